"""Looks at the user's Python without running any of it.

`authorship` tells the user's code from a library's, `bytecode` reads it, and `lookups` reads and writes objects.
`walk` goes through what an object holds: `owners`, `reach` and `generators` each ask it one question.
`watcher` notices when a trace is stale: `calls` records which functions ran, `expressions` finds what their code
reads, and `reads` follows that through the live objects and leaves `watches` on it.
"""

"""The command that starts another Python on one of safetrain's own functions."""

import sys


def python_command(module: str, call: str) -> list[str]:
    """Return a command that evaluates `module.call`, such as "main()", and imports from where this process does."""
    program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {module}; {module}.{call}"
    return [sys.executable, "-c", program]

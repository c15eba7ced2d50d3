"""Cures for what TensorFlow leaks in a script that nobody edits. `switch` turns them on, and none changes a result.

They load while Keras may be half imported, so whatever needs Keras is imported where it is first used.
"""

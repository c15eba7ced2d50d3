"""The doctor: watches a function or a script, and reports the leak's cause, its line and its fix."""

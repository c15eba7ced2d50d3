"""Keras's own methods, sent to safetrain in a program that nobody edits."""

"""Watches a running loop from other threads: to name a stall, and to show others how far it has come."""

"""The one loop: epochs, callbacks, progress and stops."""

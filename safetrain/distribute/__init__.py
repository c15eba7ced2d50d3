"""One step on several devices, and several workers acting as one."""

"""How much memory a process uses, how much is left, and the guard between the two. Nothing here loads TensorFlow."""

from safetrain.memory.guard import MemoryGuard
from safetrain.memory.sizes import Size, format_size, parse_size
from safetrain.memory.supervision import report_progress, request_restart
from safetrain.memory.usage import gpu_memory, live_heap, memory_usage, trim

__all__ = [
    "MemoryGuard",
    "Size",
    "format_size",
    "gpu_memory",
    "live_heap",
    "memory_usage",
    "parse_size",
    "report_progress",
    "request_restart",
    "trim",
]

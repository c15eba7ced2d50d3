"""Allocators that are preloaded in place of glibc's."""

import ctypes.util
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["tcmalloc_minimal", "jemalloc"])
def test_a_leak_is_seen_under_another_allocator(name):
    library = ctypes.util.find_library(name)
    assert library, f"lib{name} isn't installed; .ci/run names its package"
    code = (
        "import numpy, safetrain; freed = [numpy.ones(1 << 17) for _ in range(100)]; del freed; held = []\n"
        "print(safetrain.diagnose(lambda: held.append(numpy.ones(1 << 17))).leaking)\n"
        "print(safetrain.diagnose(lambda: numpy.ones(1 << 17).sum()).leaking)"
    )
    ran = subprocess.run([sys.executable, "-c", code], env={**os.environ, "LD_PRELOAD": library}, capture_output=True)
    assert ran.stdout.split() == [b"True", b"False"]

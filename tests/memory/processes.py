"""Helpers for tests that need a process of their own."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from safetrain.memory.tree import is_alive

MIB = 2**20
REPOSITORY = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY)}


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return str(path)


def start_python(*args, **options):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *args], **{"env": ENVIRONMENT, **streams, **options})


def run_python(*args, **options):
    options = {"env": ENVIRONMENT, "input": "", **options}
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=240, **options)


def ends_soon(pid, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if not is_alive(psutil.Process(pid)):
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False

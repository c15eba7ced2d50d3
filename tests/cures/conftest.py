import json
import subprocess
import sys

import pytest


@pytest.fixture
def plain_and_patched():
    """Return a function that runs a module of programs without and with the patch, and returns what both print."""

    def run(module, *names):
        commands = [[sys.executable], [sys.executable, "-m", "safetrain", "run", "--patch"]]
        done = [subprocess.run([*each, module.__file__, *names], capture_output=True, text=True) for each in commands]
        assert [each.stderr[-3000:] for each in done if each.returncode] == []
        return [json.loads(each.stdout) for each in done]

    return run

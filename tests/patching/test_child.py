"""A script under `safetrain run --patch` is patched, or it doesn't run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from safetrain.patching import child

IS_PATCHED = "from safetrain.patching import switch; print(switch.in_force() is not None)"


def start(**changes):
    environment = {**os.environ, **child.environment({}, None, None), **changes}
    return subprocess.run([sys.executable, "-c", IS_PATCHED], env=environment, capture_output=True, text=True)


def test_a_command_from_another_copy_of_the_package_patches_the_script(tmp_path):
    copy = shutil.copytree(Path(child.__file__).with_name("startup"), tmp_path / "startup")
    assert start(PYTHONPATH=str(copy)).stdout == "True\n"


def test_a_script_whose_patch_cant_start_isnt_run():
    done = start(SAFETRAIN_PATCH="{}")
    assert (done.returncode, done.stdout) == (2, "") and "the patch couldn't start" in done.stderr

"""Runs a script as `safetrain run --checkpoint-dir` does, kills it at a chosen point, and compares what it leaves.

Each run is a real process. To spare the import of TensorFlow it is forked from a server that has run no op, and each
of the two servers has its own hash seed.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.resume.scripts import HELPER, Script

ROOT = Path(__file__).parents[2]


class Ran(NamedTuple):
    code: int
    results: list[str]
    files: dict[str, str]
    said: str
    points: int
    """How many points it has passed at which it could have been killed."""

    def ends_as(self, other):
        return self.code == 0 and (self.results, self.files) == (other.results, other.files)


class Outcome(NamedTuple):
    parts: tuple[str, ...]
    restart: str
    """One of "same", "warned", "refused" and "wrong"; or "own file", if it loads one that no checkpoint knows of."""
    edit: str
    """One of "refused", "new" (it ends as the edited script does in a new directory) and "wrong"."""
    details: str


class Server:
    def __init__(self, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": str(ROOT)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([sys.executable, "-m", __name__], env=environment, text=True, **pipes)

    def run(self, folder, source, kill_at=None):
        (folder / "site-packages").mkdir(parents=True, exist_ok=True)
        (folder / "site-packages" / "helpers.py").write_text(HELPER)
        (folder / "train.py").write_text(source)
        print(json.dumps([str(folder), kill_at]), file=self._process.stdin, flush=True)
        code = int(self._process.stdout.readline())
        printed, said = ((folder / name).read_text() for name in ("stdout", "stderr"))
        out = folder / next(iter(re.findall(r"^OUT (.*)", printed, re.MULTILINE)), "out")
        files = {str(path.relative_to(out)): _content(path) for path in out.rglob("*") if _counts(path) and code == 0}
        points = int(next(iter(re.findall(r"^POINTS (\d+)", printed, re.MULTILINE)), 0))
        return Ran(code, re.findall(r"^RESULT .*", printed, re.MULTILINE), files, said, points)

    def close(self):
        self._process.communicate()


@contextlib.contextmanager
def servers():
    with contextlib.closing(Server(1)) as first, contextlib.closing(Server(2)) as second:
        yield first, second


def trial(seed, first, second):
    """Kill a script and restart it; and give the same directory to the script with one edit."""
    script, rng = Script.draw(seed), random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        calm, killed, edited, fresh = (Path(scratch, name) for name in ("calm", "killed", "edited", "fresh"))
        expected = first.run(calm, script.source())
        assert expected.code == 0, f"Script {seed} fails by itself:\n{expected.said}"
        point = rng.randint(1, expected.points)
        assert first.run(killed, script.source(), point).code == -signal.SIGKILL
        reloads = script.parts[0] in ("its own reload", "a sweep that skips what is done")
        shutil.copytree(rng.choice([killed, calm]), edited, ignore=shutil.ignore_patterns("done-*", "resume-*"))
        is_ahead = reloads and any(killed.glob("resume-*")) and not any(killed.glob("run/*.npz"))

        again = second.run(killed, rng.choice([script.source(), script.with_prints()]))
        restart = "same" if again.ends_as(expected) else "refused" if _is_refused(again) else "wrong"
        restart = "own file" if restart == "wrong" and (is_ahead or "BadZipFile" in again.said) else restart
        restart = "warned" if restart == "same" and "SafeTrainWarning" in again.said + expected.said else restart

        source = script.source(knob := rng.randrange(len(script.knobs)))
        changed = second.run(edited, source)
        edit = (
            "refused"
            if _is_refused(changed)
            else "new"
            if changed.results == first.run(fresh, source).results
            else "wrong"
        )
    details = f"Script {seed}, killed at point {point}:\n{again.said}\nWith {script.knobs[knob]}:\n{changed.said}"
    return Outcome(script.parts, restart, edit, details)


def _is_refused(ran):
    return "belongs to another run" in ran.said


def _counts(path):
    """A tuner's records hold times."""
    return path.is_file() and not (path.suffix == ".json" and "tuning" in path.parts)


def _content(path):
    """Return a checksum of a file; of a model's, one of its arrays, since the rest holds a date."""
    import h5py

    content = path.read_bytes()
    if path.suffix in (".keras", ".h5"):
        source = zipfile.ZipFile(path).read("model.weights.h5") if path.suffix == ".keras" else content
        arrays = []
        with h5py.File(io.BytesIO(source)) as file:
            file.visititems(lambda _, item: arrays.append(item[()].tobytes()) if hasattr(item, "dtype") else None)
        content = b"".join(arrays)
    return hashlib.sha256(content).hexdigest()


def _serve():
    import keras_tuner  # noqa: F401

    import safetrain.checkpoint
    import safetrain.cures.switch
    import safetrain.patching.router  # noqa: F401

    for line in sys.stdin:
        if not (child := os.fork()):
            _run(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run(folder, kill_at):
    import numpy as np

    import safetrain
    from safetrain.steps.runner import Runner

    os.chdir(folder)
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.path.insert(0, os.path.abspath("site-packages"))
    points = []

    def with_a_point(function):
        def call(*args, **kwargs):
            points.append(None)
            if len(points) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    # Before a pass's steps, in the middle of each save, and after each fit.
    Runner.begin_pass, Runner.finalize, os.fsync = map(with_a_point, (Runner.begin_pass, Runner.finalize, os.fsync))
    random.seed(0)
    np.random.seed(0)
    code = 0
    try:
        with safetrain.patch(checkpoint_dir="run"):
            runpy.run_path("train.py", run_name="__main__")
    except Exception:
        traceback.print_exc()
        code = 1
    print("POINTS", len(points), flush=True)
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _serve()

"""`safetrain run --patch`, and the options that imply it."""

import argparse
import ast
import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetrain.errors import CheckpointError
from safetrain.messages import tell
from safetrain.patching import child, page
from safetrain.patching.other_programs import OtherPrograms
from safetrain.resume.schedule import Schedule
from safetrain.runs import command_line
from safetrain.runs.supervisor import Supervisor
from safetrain.state import disk
from safetrain.state.locks import DirectoryLock

SEED_FORMAT = 1
_SEED_FILE = "safetrain-seed.json"
_CHECK = """
import json, sys, safetrain
try:
    safetrain.patch(**json.loads(sys.argv[1]))
except (TypeError, ValueError, MemoryError) as error:
    print(error)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("patching", "Each of the others implies --patch.")
    group.add_argument("--patch", action="store_true", help="run Keras's fit, evaluate and predict through safetrain")
    group.add_argument("--checkpoint-dir", metavar="DIR", help="save every fit here, and resume from here")
    group.add_argument(
        "--checkpoint-every", type=_when, metavar="WHEN", help='"epoch" (the default), a number of steps, or "10min"'
    )
    group.add_argument(
        "--resume",
        choices=("auto", "anyway", "afresh"),
        help="auto (the default) resumes only the same run, anyway a changed one too, and afresh moves it aside",
    )
    group.add_argument(
        "--set", type=_setting, action="append", metavar="NAME=VALUE", help="any other option of patch, as in jit=False"
    )
    group.add_argument(
        "--report", type=command_line.page_path, metavar="FILE.html", help="write where the time and the memory went"
    )


def is_asked_for(args: argparse.Namespace) -> bool:
    return args.patch or any(
        each is not None for each in (args.checkpoint_dir, args.checkpoint_every, args.resume, args.set, args.report)
    )


def run(parser: argparse.ArgumentParser, args: argparse.Namespace, script: Sequence[str]) -> int:
    options: dict[str, Any] = dict(args.set or ())
    if options and (fault := _fault_in(options)):
        parser.error(f"--set: {fault}")
    seed = None
    if args.checkpoint_dir is not None:
        try:
            directory = _directory(args.checkpoint_dir, afresh=args.resume == "afresh")
            seed = _seed_in(directory)
        except CheckpointError as error:
            parser.error(str(error))
        options |= {"checkpoint_dir": str(directory), "checkpoint_every": args.checkpoint_every or "epoch"}
        options |= {"resume": "anyway"} if args.resume == "anyway" else {}
    elif args.checkpoint_every is not None:
        parser.error("--checkpoint-every saves nothing without --checkpoint-dir. Pass that too.")
    elif args.resume is not None:
        parser.error("--resume has nothing to resume without --checkpoint-dir. Pass that too.")
    with tempfile.TemporaryDirectory(prefix="safetrain-") as journals:
        environment = child.environment(options, seed, journals if args.report else None)
        onlooker = _Onlooker(args, " ".join(script), Path(journals), options.get("checkpoint_dir"))
        supervisor = onlooker.supervisor = Supervisor(
            [sys.executable, *script],
            limit=args.memory_limit,
            restarts=args.restarts,
            environment=environment,
            meanwhile=onlooker.look_soon,
        )
        code = supervisor.run()
        onlooker.finish(code)
    return code


class _Onlooker:
    """What the supervisor does beside its watch on memory: it keeps the page up to date, and looks for other programs.

    That happens in another thread, since a slow disk mustn't delay a kill.
    """

    supervisor: Supervisor

    def __init__(self, args: argparse.Namespace, script: str, journals: Path, directory: str | None) -> None:
        self._args, self._script, self._journals = args, script, journals
        self._others = OtherPrograms(Path(directory)) if directory else None
        self._due = time.monotonic() + 1
        self._looking: threading.Thread | None = None

    def look_soon(self, pid: int) -> None:
        if time.monotonic() >= self._due and not (self._looking and self._looking.is_alive()):
            self._due = time.monotonic() + page.SECONDS_BETWEEN_PAGES
            self._looking = threading.Thread(target=self._look, args=(pid,), daemon=True)
            self._looking.start()

    def finish(self, code: int) -> None:
        if self._looking:
            self._looking.join()
        try:
            self._write_page(code)
        except OSError as error:
            tell(f"can't write the page: {error}")

    def _look(self, pid: int) -> None:
        if self._others:
            self._others.look(pid)
        with contextlib.suppress(OSError):
            self._write_page(None)

    def _write_page(self, code: int | None) -> None:
        if self._args.report:
            written = [json.loads(path.read_text()) for path in sorted(self._journals.glob("*.json"))]
            attempts, endings = list(self.supervisor.attempts), list(self.supervisor.endings)
            html = page.render(page.Job(self._script, self._args.memory_limit, attempts, endings, written, code))
            self._args.report.write_text(html, encoding="utf-8", errors="replace")


def _directory(given: str, *, afresh: bool) -> Path:
    """Make the directory. With `afresh` its run is moved aside, once, so that this command's restarts resume."""
    from safetrain.state.store import set_aside  # the other commands start without NumPy

    directory = disk.writable_directory("--checkpoint-dir", given)
    if afresh:
        lock = DirectoryLock.acquire(directory, shared_here=False)
        if folder := set_aside(directory, [_SEED_FILE]):
            tell(f"the directory's earlier run has been moved to {folder}")
        lock.release()
    return directory


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and (name := name.strip().replace("-", "_")).isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} isn't NAME=VALUE, such as jit=False.")
    if name in ("checkpoint_dir", "checkpoint_every", "resume"):
        raise argparse.ArgumentTypeError(f"`{name}` has an option of its own: --{name.replace('_', '-')}.")
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        is_a_keyword = value.lower() in ("true", "false", "none")
        return name, json.loads(json.dumps(ast.literal_eval(value.capitalize() if is_a_keyword else value)))
    return name, value


def _fault_in(options: dict[str, Any]) -> str:
    """Return what `patch` has against these options. Another process asks it, as this one loads no TensorFlow."""
    ran = subprocess.run([sys.executable, "-c", _CHECK, json.dumps(options)], capture_output=True, text=True)
    return ran.stdout.strip()


def _seed_in(directory: Path) -> int:
    """Return the seed of the directory's run, drawn at its first start."""
    path = directory / _SEED_FILE
    try:
        if disk.text_of(path) is None:
            with disk.written_whole(path, path.with_suffix(f".{secrets.token_hex(4)}")) as file:
                file.write(json.dumps({"format": SEED_FORMAT, "seed": secrets.randbits(31)}).encode())
        stored = json.loads(path.read_text())
        if stored["format"] <= SEED_FORMAT:
            return int(stored["seed"]) % 2**32
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} can't be read ({error}). Remove it, or use another directory.") from error
    raise CheckpointError(f"{path} is from a newer safetrain. Upgrade safetrain, or use another directory.")


def _when(text: str) -> int | str:
    every = int(text) if text.isdecimal() else text
    try:
        Schedule.parse(every)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return every

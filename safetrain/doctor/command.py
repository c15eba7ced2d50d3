"""`safetrain doctor`: runs a script in a watched process, under the memory guard, and reports on it."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetrain.doctor.diagnosis import Diagnosis
from safetrain.doctor.page import render
from safetrain.doctor.report import FAILURE, DoctorReport
from safetrain.messages import tell
from safetrain.runs import command_line
from safetrain.runs.supervisor import Supervisor


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="watch a script, and name the cause, the line and the fix of its leak",
        description="Run an unmodified script for a while, and say whether it leaks memory, why, and on which line.",
        usage="%(prog)s [--seconds N] [--memory-limit SIZE] [--json] [--report FILE.html] "
        "(script.py | -m module) [args]",
        epilog="Exit code: 0 no leak, 1 a leak, 2 the script or the command failed, 3 can't tell.",
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=30,
        metavar="N",
        help="stop the script after this long, not counting the import of TensorFlow (default 30)",
    )
    command_line.add_memory_limit(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, and send the script's output to stderr")
    parser.add_argument(
        "--report", type=command_line.page_path, metavar="FILE.html", help="also write a page with charts"
    )
    command_line.add_script(parser)

    def doctor(args: argparse.Namespace) -> int:
        script = command_line.checked_script(parser, args)
        if script[0] != "-m" and not os.path.isfile(script[0]):
            parser.error(f"{script[0]!r} is not a file, and the doctor reads the script's lines. Name a .py file.")
        report = examine(script, seconds=args.seconds, limit=args.memory_limit, keep_stdout_clean=args.json)
        print(report.to_json() if args.json else _printable(f"\n{report.to_text()}"))
        try:
            if args.report:
                args.report.write_text(render(report), encoding="utf-8", errors="replace")
        except OSError as error:
            tell(f"can't write the page: {error}")
            return FAILURE
        return report.exit_code

    parser.set_defaults(handler=doctor)


def examine(script: Sequence[str], *, seconds: float, limit: int | None, keep_stdout_clean: bool) -> DoctorReport:
    """Run a script under the doctor in a supervised process, and return its report."""
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        path = Path(folder, "report.json")
        options = {"report": str(path), "seconds": seconds, "limit": limit, "keep_stdout_clean": keep_stdout_clean}
        command = [sys.executable, "-m", "safetrain.doctor.child", json.dumps(options), *script]
        code = Supervisor(command, limit=limit, restarts=None).run()
        if path.exists():
            report = DoctorReport.from_json(path.read_text())
        else:
            report = DoctorReport(
                script[script[0] == "-m"], Diagnosis(None, note="The script never started.", round="second")
            )
    return report if report.ending != "running" else dataclasses.replace(report, **_sudden_ending(code))


def _sudden_ending(code: int) -> dict[str, Any]:
    """Return the report's `ending` and `error` from the exit code of a process that died before it could write them."""
    if code == 0:
        return {"ending": "finished"}
    if code - 128 in (signal.SIGINT, signal.SIGTERM):
        return {"ending": "interrupted"}
    if code == 128 + 9:
        return {"ending": "memory", "error": "it was killed"}
    with contextlib.suppress(ValueError):
        return {"ending": "failed", "error": f"it died of {signal.Signals(code - 128).name}"}
    return {"ending": "failed", "error": f"its exit code was {code}"}


def _printable(text: str) -> str:
    """Escape control characters, and those that stdout can't encode. Names from the script may hold either."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds.")

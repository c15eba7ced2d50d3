"""The command line: `safetrain run`, `safetrain doctor` and `safetrain info`. It never imports TensorFlow."""

import argparse
import os
import sys
from collections.abc import Sequence

import safetrain
from safetrain import info, metal
from safetrain.doctor import command as doctor
from safetrain.memory import format_size, memory_usage, parse_size
from safetrain.runs.restarts import Restarts
from safetrain.runs.supervisor import Supervisor


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit code."""
    parser = argparse.ArgumentParser(prog="safetrain", description="TensorFlow training that finishes.")
    parser.add_argument("--version", action="version", version=f"safetrain {safetrain.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_run(subparsers)
    doctor.add_parser(subparsers)
    _add_info(subparsers)
    args = parser.parse_args(argv)
    return args.handler(args)


def _add_run(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script under a memory limit, and restart it when memory stops it",
        description="Run an unmodified Python script, and kill it and its children before they exhaust the memory.",
        usage="%(prog)s [--memory-limit SIZE] [--restarts N] script.py [args]",
    )
    parser.add_argument(
        "--memory-limit",
        type=_memory_limit,
        metavar="SIZE",
        help='such as 8GiB or 80%%; "auto", the default, acts only when the machine or the container runs out',
    )
    parser.add_argument(
        "--restarts", type=_restarts, default="0", metavar="N", help="start the script again up to N times (default 0)"
    )
    # One REMAINDER, since argparse would drop a "--" that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="script.py [args]", help="passed on unchanged")

    def run(args: argparse.Namespace) -> int:
        script = args.script[1:] if args.script[:1] == ["--"] else args.script
        if not script:
            parser.error("name the script to run")
        if not os.path.exists(script[0]):
            hint = " Leave out the interpreter: safetrain uses its own." if "python" in script[0] else ""
            parser.error(f"there is no script {script[0]!r} in {os.getcwd()}.{hint}")
        if fault := metal.broken_install():
            print(f"safetrain: {fault}", file=sys.stderr)
        return Supervisor([sys.executable, *script], limit=args.memory_limit, restarts=args.restarts).run()

    parser.set_defaults(handler=run)


def _add_info(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show versions, devices, memory limits and known problems"

    def show(args: argparse.Namespace) -> int:
        print(info.report())
        return 0

    subparsers.add_parser("info", help=summary, description=f"{summary.capitalize()}.").set_defaults(handler=show)


def _memory_limit(text: str) -> int | None:
    if text == "auto":
        return None
    try:
        limit = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if limit < (used := memory_usage()):
        raise argparse.ArgumentTypeError(f"{text!r} is below the {format_size(used)} that Python needs to start.")
    return limit


def _restarts(text: str) -> Restarts:
    try:
        return Restarts(int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more.") from None

"""The command line: `safetrain run`, `doctor`, `inspect` and `info`. It never imports TensorFlow."""

import argparse
import json
import sys
from collections.abc import Sequence

import safetrain
from safetrain import info, metal
from safetrain.doctor import command as doctor
from safetrain.errors import CheckpointError
from safetrain.memory import format_size, memory_usage
from safetrain.messages import tell
from safetrain.patching import command as patching
from safetrain.runs import command_line
from safetrain.runs.restarts import Restarts
from safetrain.runs.supervisor import Supervisor


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit code."""
    parser = argparse.ArgumentParser(prog="safetrain", description="TensorFlow training that finishes.")
    parser.add_argument("--version", action="version", version=f"safetrain {safetrain.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_run(subparsers)
    doctor.add_parser(subparsers)
    _add_inspect(subparsers)
    _add_info(subparsers)
    args = parser.parse_args(argv)
    return args.handler(args)


def _add_run(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script under a memory limit; with --patch also faster, and resumable",
        description="Run an unmodified Python script, and kill it and its children before they exhaust the memory.",
        usage="%(prog)s [--memory-limit SIZE] [--restarts N] [--patch] [--checkpoint-dir DIR] "
        "[--checkpoint-every WHEN] [--resume {auto,anyway,afresh}] [--set NAME=VALUE] "
        "[--report FILE.html] (script.py | -m module) [args]",
    )
    command_line.add_memory_limit(parser, _memory_limit)
    parser.add_argument(
        "--restarts", type=_restarts, default="0", metavar="N", help="start the script again up to N times (default 0)"
    )
    patching.add_arguments(parser)
    command_line.add_script(parser)

    def run(args: argparse.Namespace) -> int:
        script = command_line.checked_script(parser, args)
        if fault := metal.broken_install():
            tell(str(fault))
        if patching.is_asked_for(args):
            return patching.run(parser, args, script)
        return Supervisor([sys.executable, *script], limit=args.memory_limit, restarts=args.restarts).run()

    parser.set_defaults(handler=run)


def _add_inspect(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="show how a checkpoint directory's run is doing, and what it holds",
        description="Show whether the run is alive and how far it has come, and each fit's History and files. It exits "
        "with 1 if a file isn't sound, and with 2 if there is no run.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with the whole History")
    parser.add_argument("directory", metavar="DIR", help="a checkpoint directory, or one file of it")

    def show(args: argparse.Namespace) -> int:
        from safetrain.state import inspection  # the other commands start without NumPy

        try:
            report = inspection.inspect(args.directory)
        except CheckpointError as error:
            tell(str(error))
            return 2
        print(json.dumps(report) if args.json else inspection.to_text(report))
        return 0 if inspection.is_sound(report) else 1

    parser.set_defaults(handler=show)


def _add_info(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show versions, devices, memory limits and known problems"

    def show(args: argparse.Namespace) -> int:
        print(info.report())
        return 0

    subparsers.add_parser("info", help=summary, description=f"{summary.capitalize()}.").set_defaults(handler=show)


def _memory_limit(text: str) -> int | None:
    limit = command_line.memory_limit(text)
    if limit is not None and limit < (used := memory_usage()):
        raise argparse.ArgumentTypeError(f"{text!r} is below the {format_size(used)} that Python needs to start.")
    return limit


def _restarts(text: str) -> Restarts:
    try:
        return Restarts(int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more.") from None

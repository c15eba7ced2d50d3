"""The arguments that `safetrain run` and `safetrain doctor` share."""

import argparse
import os
from collections.abc import Callable

from safetrain.memory.sizes import parse_limit


def memory_limit(text: str) -> int | None:
    try:
        return parse_limit(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_memory_limit(parser: argparse.ArgumentParser, parse: Callable[[str], int | None] = memory_limit) -> None:
    parser.add_argument(
        "--memory-limit",
        type=parse,
        metavar="SIZE",
        help='such as 8GiB or 80%%; "auto", the default, acts only when the machine or the container runs out',
    )


def add_script(parser: argparse.ArgumentParser) -> None:
    # One REMAINDER, since argparse would drop a "--" that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="script.py [args]", help="passed on unchanged")


def checked_script(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Return the script and its arguments, or exit. As for `python`, it may be a folder, a zip file or a pipe."""
    script = words[1:] if words[:1] == ["--"] else words
    if not script:
        parser.error("name the script to run")
    if not os.path.exists(script[0]):
        hint = " Leave out the interpreter: safetrain uses its own." if "python" in script[0] else ""
        parser.error(f"there is no script {script[0]!r} in {os.getcwd()}.{hint}")
    return script

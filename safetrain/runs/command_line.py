"""The arguments that `safetrain run` and `safetrain doctor` share."""

import argparse
import importlib.util
import os
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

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
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    # One REMAINDER, since argparse would drop a "--" that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="script.py [args]", help="passed on unchanged")


def page_path(text: str) -> Path:
    path = Path(text).absolute()
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"{text!r} looks like the script. Name the page first: --report page.html")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {text!r}. Name a file in a folder that exists.")
    return path


def find_module(name: str) -> ModuleSpec | None:
    """Return what `python -m name` would run, without importing the packages on the way."""
    top, *inner = name.split(".")
    spec = top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))
    for part in [*inner, "__main__"]:
        if spec and (folders := spec.submodule_search_locations) is not None:
            spec = PathFinder.find_spec(part, list(folders))
        elif part != "__main__":
            return None
    return spec or None


def checked_script(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    """Return what follows `python` on its command line, or exit. A script may be a folder, a zip file or a pipe."""
    if args.module is not None:
        words = [*args.module, *args.script]
        if not words:
            parser.error("name the module to run")
        if find_module(words[0]) is None:
            parser.error(f"there is no module {words[0]!r} to run in {os.getcwd()}, and none is installed.")
        return ["-m", *words]
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        parser.error("name the script to run")
    if not os.path.exists(script[0]):
        hint = " Leave out the interpreter: safetrain uses its own." if "python" in script[0] else ""
        parser.error(f"there is no script {script[0]!r} in {os.getcwd()}.{hint}")
    return script

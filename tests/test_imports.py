"""What the import contracts in pyproject.toml can't see: whether an import happens as its module loads."""

from tests.memory.processes import run_python

IMPORT_ALL = """
import importlib, pkgutil, sys
import safetrain.cli, safetrain.testing

for part in ("memory", "leaks", "runs", "doctor"):
    package = importlib.import_module(f"safetrain.{part}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(sorted({"tensorflow", "keras"} & sys.modules.keys()))
"""


def test_importing_what_watches_or_starts_a_job_loads_no_tensorflow():
    result = run_python("-c", IMPORT_ALL)
    assert result.stdout == "[]\n", result.stderr

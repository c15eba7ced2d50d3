"""An upgrade that moves a private name: a cure goes quietly, and a need gives one clear error."""

import ast
import re
import sys
from pathlib import Path

import pytest
from tensorflow.python import pywrap_tfe
from tensorflow.python.ops import summary_ops_v2

import safetrain
from safetrain import SafeTrainer, SafeTrainError
from safetrain._private import access, caches
from safetrain.errors import SafeTrainWarning
from tests.zoo import data, linear

PACKAGE = Path(safetrain.__file__).parent


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(access, "_reported", set())


def test_a_fit_goes_on_without_a_name_that_serves_only_a_cure(monkeypatch):
    monkeypatch.delattr(pywrap_tfe, "TFE_ClearScalarCache")
    with pytest.warns(SafeTrainWarning, match="TFE_ClearScalarCache.*Training goes on") as caught:
        assert len(SafeTrainer(linear()).fit(*data(), epochs=3, verbose=0).epoch) == 3
    assert [each.category for each in caught].count(SafeTrainWarning) == 1


def test_a_whole_module_that_serves_only_a_cure_may_go(monkeypatch):
    monkeypatch.setattr(caches, "script_ops", access.Module("tensorflow.python.ops.script_ops"))
    monkeypatch.setitem(sys.modules, "tensorflow.python.ops.script_ops", None)
    with pytest.warns(SafeTrainWarning, match="script_ops"):
        assert caches.py_function_count() == 0


def test_a_name_that_training_needs_gives_an_error_that_names_the_tested_releases(monkeypatch):
    monkeypatch.delattr(summary_ops_v2, "_summary_state")
    with pytest.raises(SafeTrainError, match=r"_summary_state.*tested on TensorFlow 2\.18"):
        SafeTrainer(linear()).fit(*data(), verbose=0)


def test_an_error_in_the_users_own_code_is_not_blamed_on_an_upgrade():
    with pytest.raises(AttributeError, match="typo"):
        access.needed(lambda: None.typo)()
    with pytest.raises(AttributeError, match="typo"):
        access.optional(None)(lambda: None.typo)()


def test_private_names_are_used_nowhere_else():
    named_tuples = {"_replace", "_fields", "_asdict", "_make"}
    standard = {"_getframe", "_exit", "_current_frames"}
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if "_private" not in path.parts}
    ours = {name for source in sources.values() for name in re.findall(r"(?:self\.|cls\.|def |\n    )(_\w+)", source)}
    found = []
    for path, source in sources.items():
        found += [
            (path.name, each) for each in re.findall(r"(?:from|import) (tensorflow\.python|\w*keras\.src)", source)
        ]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                found += [(path.name, node.attr)] * (node.attr not in ours | named_tuples | standard)
    assert found == []


def test_every_function_that_uses_a_private_name_is_named_by_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    functions = [
        f"{path.stem}.{name}"
        for path in (PACKAGE / "_private").glob("*.py")
        for name in re.findall(r"^def ([a-z]\w*)", path.read_text(), re.MULTILINE)
    ]
    assert len(functions) > 50
    assert [name for name in functions if name not in tests] == []

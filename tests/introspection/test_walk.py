"""The walk, and the three questions that are asked of it. Checkpoints store its paths, and the order of `owners`."""

import functools
import random
import textwrap
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain.introspection import lookups
from safetrain.introspection.generators import generators_of
from safetrain.introspection.owners import OwnerScan
from safetrain.introspection.reach import Reach
from safetrain.introspection.walk import Walk

PRELUDE = """
import collections, dataclasses, functools, types, keras, numpy as np, tensorflow as tf
a, b, c = (tf.Variable(0.0) for _ in range(3))
target, rng = [0.5], np.random.default_rng(0)
module = types.ModuleType("settings")
module.target, module.unused = target, [1.0]
class Plain:
    def __init__(self, **attributes): vars(self).update(attributes)
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    held: object
"""


def load(source):
    exec(PRELUDE + textwrap.dedent(source), namespace := {"__name__": __name__})
    return types.SimpleNamespace(**namespace)


PATHS = {
    "root = Plain(log=target)": ("log",),
    "root = Plain(inner=Slotted(target))": ("inner", "held"),
    "root = {'key': collections.deque([Plain(), target])}": ("key", 1),
    "root = types.SimpleNamespace(part=types.SimpleNamespace(log=target))": ("part", "log"),
    "root = lambda: target": ("target",),
    "root = (lambda kept: lambda: kept)(target)": ("kept",),
    "root = lambda: module.target": ("module", "target"),
    "root = functools.partial(print, Plain(), log=target, end=Plain())": ("keywords", "log"),
    "root = tf.function(lambda: target)": ("python_function", "target"),
    "class Own:\n  def hook(self): return target\nroot = Own().hook": ("__func__", "target"),
    "class Own:\n  shared = target\nroot = Own()": ("__class__", "shared"),
}


@pytest.mark.parametrize(("source", "path"), PATHS.items())
def test_a_value_is_found_by_a_path_at_which_it_can_be_replaced(source, path):
    program = load(source)
    slot = Reach(program.root, (), into_code=True).slots[path]
    assert slot.value is program.target and slot.checksum is not None and not slot.is_entered
    assert lookups.put(slot.parent.value, path[-1], other := [0.25])
    assert Walk(program.root).slots[path].value is other


@pytest.mark.parametrize(
    "source",
    [
        "root = lambda: module.unused",
        "root = Plain(layer=keras.layers.Dense(1))\nvars(root.layer)['log'] = target",
        "import logging\nroot = Plain(record=logging.makeLogRecord({'log': target}))",
        "root = Plain(many=[Plain(log=target)] * 5000)",
    ],
)
def test_the_walk_leaves_out_what_is_unnamed_a_librarys_or_too_long(source):
    program = load(source)
    assert not any(slot.value is program.target for slot in Walk(program.root).slots.values())


def test_the_walk_ends_on_a_cycle_and_runs_none_of_the_users_code():
    class Touchy:
        def __getattr__(self, name):
            raise SystemExit(name)

        rate = property(lambda _: pytest.fail("it ran a property"))

    root = Touchy()
    root.itself = root
    assert not Walk(root).slots["itself",].is_entered


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("root = Plain(rng=rng, again=rng)", ["data.rng"]),
        ("root = Plain(steps=[Plain(draw=rng.normal)])", ["data.steps.0.draw"]),
        ("root = Plain(augment=lambda x: x + rng.normal())", ["data.augment.rng"]),
        ("class Own:\n  def __getitem__(self, _): return rng.normal()\nroot = Own()", ["data.rng"]),
        ("import argparse\nroot = Plain(library=argparse.Action([], 'x', const=rng))", ["data.library.const"]),
        ("import random\nroot = Plain(rng=random.SystemRandom())", []),
    ],
)
def test_generators_are_named_by_the_way_to_them(source, names):
    found = generators_of("data", load(source).root)
    assert [name for name, each in found.items() if each is not random.random.__self__] == names


@pytest.mark.parametrize(
    ("source", "owners"),
    [
        ("def step(): return c + a + b", ["c", "a", "b"]),
        ("def helper(): return c\ndef step(): return b + helper() + a", ["b", "c", "a"]),
        ("parts = {'x': b, 'y': a}\ndef step(): return parts['y'] + sum(parts.values())", ["parts['y']", "parts['x']"]),
        ("held = Plain(unused=a, used=b)\ndef step(): return held.used", ["held.used"]),
        ("held = Plain(late=a)\ndef read(it): return it.late\ndef step(): return read(held) + b", ["b", "held.late"]),
        ("m = tf.Module()\nm.of = {'k': (a, b)}\nheld = m.of\ndef step(): return held['k'][1]", ["held['k'][1]"]),
        ("def step(weight=c): return a * weight", ["a", "weight"]),
        ("step = functools.partial(lambda x, y: x + c, b, y=a)", ["c", "step[0]", "step['y']"]),
        ("inner = tf.function(lambda: b)\ndef step(): return inner() + a", ["b", "a"]),
        ("def step(): return tf.numpy_function(helper, [a], [])\ndef helper(_): return b", ["a"]),
    ],
)
def test_owners_come_in_the_order_in_which_the_code_names_them(source, owners):
    assert list(OwnerScan({"step": load(source).step}).owners) == owners


def test_a_scan_names_the_first_value_that_has_changed():
    config, log, array = {"rate": 0.1}, [], np.zeros(3)
    layer, draw = keras.layers.Dense(1), functools.partial(np.random.default_rng(0).normal, size=2)
    inner = tf.function(lambda: config["rate"])
    roots = {"step": lambda: (inner(), log, array, layer, draw)}
    before = OwnerScan(roots)
    assert (before.traced, list(before.generators)) == ([inner], ["draw"])
    assert OwnerScan(roots).first_difference(before) is None
    changes = {
        "layer.trainable": lambda: setattr(layer, "trainable", False),
        "array[...]": lambda: array.fill(1),
        "len(log)": lambda: log.append(1),
        "config['rate']": lambda: config.update(rate=0.2),
    }
    for name, change in changes.items():
        change()
        assert OwnerScan(roots).first_difference(before) == name

import functools
import json
import sys
import types

import keras
import numpy as np
import pytest

import safetrain.costs
from safetrain.introspection.authorship import is_users, packages_of


def function_in(file, module):
    namespace = {"__name__": module}
    exec(compile("def function(): pass", file, "exec"), namespace)
    return namespace["function"]


class Own:
    def method(self):
        pass


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/home/me/train.py", True),
        ("/home/me/ml-packages/helpers.py", True),
        ("<stdin>", True),
        ("<ipython-input-3-0a1b2c>", True),
        ("/opt/env/lib/python3.12/site-packages/lib/core.py", False),
        ("/usr/lib/python3/dist-packages/lib.py", False),
        (r"C:\env\Lib\site-packages\lib.py", False),
        ("/tmp/__autograph_generated_file1x2y.py", False),
        ("<frozen importlib._bootstrap>", False),
        (json.__file__, False),
        (safetrain.costs.__file__, False),
    ],
)
def test_a_file_and_a_function_in_it_get_one_verdict(file, expected):
    assert is_users(file) == is_users(function_in(file, "anything")) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (Own, True),
        (sys.modules[__name__], True),
        (sys._getframe(), True),
        (types.ModuleType("made_at_run_time"), True),
        (functools.wraps(json.dumps)(lambda: None), True),
        (function_in("/home/me/src/keras/layer.py", "keras.src.layer"), False),
        (dict, False),
        (sys, False),
        (np.ndarray, False),
        (keras.layers.Dense, False),
    ],
)
def test_classes_modules_and_frames_are_judged_by_their_origin(code, expected):
    assert is_users(code) == expected


def test_the_installed_package_of_a_step_function_is_the_users():
    step, helper, other = (function_in(f"/env/site-packages/{name}.py", name) for name in ("app.a", "app.b", "lib"))
    own = packages_of([step, Own(), Own().method])
    assert own == {"app", "tests"}
    assert (is_users(helper), is_users(helper, own), is_users(other, own)) == (False, True, False)

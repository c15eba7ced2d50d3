"""The analysis alone. It needs only NumPy, so it can be run on each Python release."""

import cProfile
import gc
import os
import shelve
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain.introspection import watches
from safetrain.introspection.authorship import packages_of
from safetrain.introspection.calls import CallRecorder
from safetrain.introspection.reads import ReadFinder
from tests.introspection import programs


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def watches_of(function):
    packages = packages_of([function])
    recorder, walk = CallRecorder(packages), ReadFinder(packages)
    with recorder.listening():
        function()
    walk.run({"step": function}, recorder.finish())
    return list(walk.watches.values())


def changed(found):
    return [watch.name for watch in found if watch.differs()]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("read", "change"), programs.SEEN)
def test_a_change_to_what_was_read_is_seen(tmp_path, read, change, in_function):
    read, change = programs.load(tmp_path, read, change, in_function=in_function)
    before, found = read(), watches_of(read)
    assert not changed(found)
    change()
    assert changed(found)
    assert read() != before


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("read", "change"), programs.UNRELATED)
def test_a_change_to_anything_else_is_not(tmp_path, read, change, in_function):
    read, change = programs.load(tmp_path, read, change, in_function=in_function)
    found = watches_of(read)
    change()
    assert not changed(found)


def test_a_change_is_described_by_the_name_in_the_code(tmp_path):
    read, change = programs.load(tmp_path, "child.method()", "child.beta = 2.0", in_function=False)
    found = watches_of(read)
    change()
    assert [watch.describe() for watch in found if watch.differs()] == [
        "`child.beta`, which it reads from outside, keeps changing: it was 1.0, and is now 2.0"
    ]


@settings(max_examples=60)
@given(
    place=st.tuples(st.integers(0, 59), st.integers(0, 69)),
    dtype=st.sampled_from(["float16", "float64", "int8", "bool", "complex64", "U2", ">f4", "object"]),
    arrange=st.sampled_from([np.asarray, np.asfortranarray, lambda array: np.repeat(array, 2, 1)[::-1, ::2]]),
    is_huge=st.booleans(),
)
def test_any_one_element_of_an_array_counts(place, dtype, arrange, is_huge):
    array = arrange(np.zeros((60, 70), dtype))
    with mock.patch.multiple(watches, COPIED_BYTES=100 if is_huge else 1 << 20, _PIECE_BYTES=500):
        found = watches_of(lambda: np.copy(array))
    assert not changed(found)
    array[place] = 1
    assert changed(found)


def test_nan_is_no_change():
    values = {"one": float("nan"), "list": [float("nan")], "array": np.full(3, np.nan)}
    found = watches_of(lambda: (values["one"], sum(values["list"]), values["array"].sum()))
    values["one"] = float("nan")
    assert not changed(found)


def test_a_mapping_whose_file_has_been_closed_raises_nothing():
    with shelve.Shelf({}) as shelf:
        shelf["beta"] = 1.0
        found = watches_of(lambda: sum(shelf.values()))
        assert not changed(found)
    assert changed(found)


def test_looking_runs_none_of_the_users_code():
    calls = []

    class Config:
        @property
        def beta(self):
            return calls.append("property")

        def __getattr__(self, name):
            return calls.append(name)

        def __getitem__(self, key):
            return calls.append(key)

    config = Config()
    changed(watches_of(lambda: (config.beta, config.other, config["item"], [config])))
    assert calls == ["property", "other", "item"]


def test_watches_keep_no_argument_alive():
    class Holder:
        def __init__(self):
            self.beta, self.weights = 1.0, np.ones(3)

        def read(self):
            return self.beta * self.weights

    holder = Holder()
    found, held = watches_of(holder.read), weakref.ref(holder)
    assert found
    del holder
    gc.collect()
    assert held() is None
    assert not changed(found)


@pytest.mark.parametrize("profiled", [False, True])
def test_a_debugger_and_a_profiler_keep_their_hooks(tmp_path, profiled):
    read, change = programs.load(tmp_path, "Base.static()", "weights['beta'] = 2.0", in_function=False)
    names, earlier, profiler = [], sys.gettrace(), cProfile.Profile()

    def debugger(frame, event, argument):
        names.append(frame.f_code.co_name)

    sys.settrace(debugger)
    try:
        if profiled:
            profiler.enable()
        found = watches_of(read)
        assert sys.gettrace() is debugger
        change()
    finally:
        profiler.disable()
        sys.settrace(earlier)
    assert "static" in names
    assert changed(found)
    assert any(getattr(entry.code, "co_name", "") == "<lambda>" for entry in profiler.getstats()) == profiled

"""Each program leaks without the patch, and is flat with it."""

import pytest

from tests.cures import leaks

QUICK = ["seeded_draws", "a_new_float", "a_graph_and_a_session_for_each_task"]


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(list(leaks.PROGRAMS), marks=pytest.mark.slow)], ids=["a few", "all"]
)
def test_each_leak_is_cured(plain_and_patched, names):
    plain, patched = plain_and_patched(leaks, *names)
    assert {name: rise for name, rise in plain.items() if rise < 0.3} == {}
    assert {name: rise for name, rise in patched.items() if rise > plain[name] / 4} == {}

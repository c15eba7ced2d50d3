"""A cure never changes a result: each program gives the same with and without the patch, in real processes."""

import json

import pytest

from tests.cures import results

QUICK = [
    "every_kind_of_draw",
    "a_seed_of_its_own_goes_on_in_its_stream",
    "py_functions_keep_their_own_gradients",
    "a_float_keeps_all_its_digits",
    "a_number_in_late_branch",
    "a_length_in_is_none",
]


def differences(ours, theirs, tolerance):
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [found for pair in zip(ours, theirs) for found in differences(*pair, tolerance)]
    is_close = tolerance and isinstance(ours, float) and ours == pytest.approx(theirs, rel=tolerance, abs=tolerance)
    return [] if is_close or json.dumps(ours) == json.dumps(theirs) else [(ours, theirs)]


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(list(results.PROGRAMS), marks=pytest.mark.slow)], ids=["a few", "all"]
)
def test_each_program_gives_what_it_gives_without_the_patch(plain_and_patched, names):
    plain, patched = plain_and_patched(results, *names)
    found = {name: differences(patched[name], plain[name], 1e-5 * (name in results.ROUNDED))[:3] for name in names}
    assert {name: each for name, each in found.items() if each} == {}

"""Composed scripts, each killed at a random point and started again in a new process with another hash seed."""

import os

import pytest

from tests.resume import restarting

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]


@pytest.fixture(scope="module")
def servers():
    with restarting.servers() as both:
        yield both


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 6, 7, 11, 13, 107, 115])
def test_a_restarted_script_ends_as_an_undisturbed_one_and_an_edited_one_never_gets_its_result(seed, servers):
    outcome = restarting.trial(seed, *servers)
    assert outcome.restart == "same" and outcome.edit in ("refused", "new"), outcome.details

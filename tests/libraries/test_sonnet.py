"""Sonnet's modules and optimizers make their variables in their first call."""

import pytest
import sonnet as snt

from tests.steps.test_unbuilt_modules import assert_trains_and_resumes


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_sonnet_module_trains_and_resumes(is_passed):
    def make():
        return snt.nets.MLP([3, 1], w_init=snt.initializers.Constant(0.3)), snt.optimizers.Adam(0.1)

    assert_trains_and_resumes(make, is_passed=is_passed)

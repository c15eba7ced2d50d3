import pytest

from tests.tracing.composed import outcome


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "way"), [(1, "refused"), (2, "whole"), (3, "split"), (5, "split"), (8, "whole")])
def test_a_composed_program_gives_keras_result_or_a_clear_refusal(seed, way):
    assert outcome(seed)[0] == way

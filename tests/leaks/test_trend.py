"""The rule that tells growth from noise, on made-up series."""

from hypothesis import given
from hypothesis import strategies as st

from safetrain.leaks.trend import Trend

NOISE = 2
temporaries = st.lists(st.floats(0, 500), min_size=100, max_size=100)


def between_rounds(values):
    return Trend.of(list(enumerate(values)), NOISE, aligned=True)


def within_steps(floor, spikes):
    """Three samples in four land inside a step, on top of its temporaries."""
    return Trend.of([(t, floor(t) + spike * bool(t % 4)) for t, spike in enumerate(spikes)], NOISE, aligned=False)


@given(st.floats(0.5, 1000), st.integers(4, 200))
def test_a_straight_rise_is_steady_and_gets_its_rate(rate, rounds):
    trend = between_rounds([300 + rate * 1.01 * i for i in range(rounds + 1)])
    assert trend.steady
    assert abs(trend.rate / rate - 1.01) < 1e-6


@given(st.floats(1, 1000), st.integers(0, 10))
def test_a_warm_up_is_not_steady(rate, last_round):
    assert not between_rounds([rate * min(i, last_round) for i in range(13)]).steady


@given(st.floats(1, 1000), st.integers(1, 12))
def test_one_jump_is_not_steady(size, when):
    assert not between_rounds([size * (i >= when) for i in range(13)]).steady


@given(temporaries)
def test_temporaries_of_any_size_are_no_growth(spikes):
    trend = within_steps(lambda t: 300, spikes)
    assert trend.settled
    assert not trend.steady


@given(temporaries, st.floats(0.1, 10))
def test_temporaries_of_any_size_hide_no_growth(spikes, rate):
    assert within_steps(lambda t: 300 + rate * t, spikes).steady

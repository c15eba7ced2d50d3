import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain.memory import format_size, parse_size
from tests.memory.processes import MIB


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("8GiB", 8 * 2**30),
        ("8 gb", 8 * 10**9),
        ("8G", 8 * 2**30),
        ("8Gi", 8 * 2**30),
        ("512m", 512 * MIB),
        (" 1.5GB ", 1_500_000_000),
        (".5 TiB", 2**39),
        ("4096B", 4096),
        (4096, 4096),
        (np.int64(4096), 4096),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes_work_as_people_type_them(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("share", [0.25, "25%", "25 %", "0.25", np.float32(0.25)])
def test_a_share_is_of_the_containers_limit(container, share):
    assert parse_size(share) == 512 * MIB


@pytest.mark.parametrize(
    ("size", "fault"),
    [
        ("8", 'has no unit. Write "8GiB"'),
        ("-1GiB", "must be positive"),
        (-5, "must be positive"),
        (-0.5, "must be positive"),
        (0, "must be positive"),
        ("0%", "must be positive"),
        ("120%", "more than all"),
        (1.5, "more than all"),
        (float("nan"), "not a memory size"),
        ("lots", "not a memory size"),
        ("8 gigs", "not a memory size"),
        ("", "not a memory size"),
    ],
)
def test_a_bad_size_is_refused_by_name(size, fault):
    with pytest.raises(ValueError, match=fault) as caught:
        parse_size(size)
    assert repr(size) in str(caught.value)


@pytest.mark.parametrize("size", [True, None, [8], b"8G"])
def test_a_size_of_another_type_is_refused(size):
    with pytest.raises(TypeError, match="a number or text"):
        parse_size(size)


def test_sizes_print_with_three_digits():
    sizes = [0, 999, 312 * MIB, 1536 * MIB, 1000 * MIB, 1024 * MIB - 1, -3 * MIB]
    assert list(map(format_size, sizes)) == ["0 B", "999 B", "312 MiB", "1.5 GiB", "1000 MiB", "1 GiB", "-3 MiB"]


@given(st.integers(1, 2**50))
def test_a_printed_size_can_be_pasted_back(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.006)


@given(st.text("0123456789.-+ %kmgibe", max_size=8) | st.text(max_size=8))
def test_any_text_is_a_positive_size_or_a_value_error_that_quotes_it(text):
    try:
        assert parse_size(text) > 0
    except ValueError as error:
        assert repr(text) in str(error)

from hypothesis import given
from hypothesis import strategies as st

from safetrain.cures import tables


@given(st.lists(st.tuples(st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1), st.integers(-(2**31), 2**31 - 1))))
def test_a_table_answers_as_a_dict_does(entries):
    table, expected, most = tables.IntTable(), {}, tables._MOST_RECENT
    tables._MOST_RECENT = 3
    try:
        for key, value in entries:
            assert table.get(key) == expected.get(key)
            table.set(key, value)
            expected[key] = value
    finally:
        tables._MOST_RECENT = most
    assert sorted(table.items()) == sorted(expected.items())

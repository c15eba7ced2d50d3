import contextlib
import gc
import pickle
import re
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safetrain import MemoryLimitError
from safetrain.errors import SafeTrainWarning
from safetrain.memory import MemoryGuard, memory_usage, parse_size, trim
from safetrain.memory.growth import LimitForecast
from safetrain.memory.guard import check_with_cause
from tests.memory.processes import MIB


def limit_with_room_for(mib):
    gc.collect()
    trim()
    return memory_usage() + mib * MIB


def leak(kept, rounds=60, after_each=lambda: None):
    for _ in range(rounds):
        kept.append(np.ones(4 * MIB, "uint8"))
        time.sleep(0.011)
        after_each()


def follow(simulation, guard, sizes):
    for mib in sizes:
        simulation.set(ours=mib)
        guard.check()


def test_check_stops_a_leak_at_the_limit_with_its_rate_and_cause():
    kept = []
    guard = MemoryGuard(limit_with_room_for(64))
    with pytest.raises(MemoryLimitError, match=r"holds .* limit of .* grew by .* a second\. A list holds"), guard:
        leak(kept, after_each=lambda: check_with_cause(guard, lambda: "A list holds the arrays."))
    assert 12 <= len(kept) <= 22


def test_one_allocation_before_the_first_check_is_no_leak(simulation):
    with pytest.raises(MemoryLimitError, match="rose by 900 MiB between two checks") as caught:
        follow(simulation, MemoryGuard("1GiB"), [1200])
    assert "leak" not in str(caught.value)


def test_garbage_is_collected_before_the_guard_gives_up():
    guard = MemoryGuard(limit_with_room_for(32))
    cycle = [np.ones(96 * MIB, "uint8")]
    cycle.append(cycle)
    del cycle
    assert memory_usage() > guard.limit
    guard.check()
    assert memory_usage() < guard.limit


def test_a_block_that_never_checks_is_interrupted():
    kept, threads = [], threading.active_count()
    with pytest.raises(MemoryLimitError, match="over its limit") as caught, MemoryGuard(limit_with_room_for(32)):
        leak(kept, rounds=150)
    assert len(kept) < 150
    assert threading.active_count() == threads
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_block_that_swallows_the_interruption_still_fails():
    with pytest.raises(MemoryLimitError), MemoryGuard(limit_with_room_for(32)), contextlib.suppress(Exception):
        leak([], rounds=150)


def test_a_block_that_checks_is_stopped_nowhere_else():
    kept = []
    with MemoryGuard(limit_with_room_for(16)) as guard:
        guard.check()
        leak(kept, rounds=16)
        time.sleep(0.2)
        with pytest.raises(MemoryLimitError):
            guard.check()


def test_a_guard_can_be_nested_and_entered_again():
    guard = MemoryGuard(limit_with_room_for(32))
    with guard:
        pass
    with pytest.raises(MemoryLimitError), guard:
        with guard:
            pass
        leak([], rounds=150)


def test_none_turns_the_guard_off(simulation):
    with MemoryGuard(None) as guard:
        guard.require(2**60, "everything")
        follow(simulation, guard, range(300, 2048, 20))
    assert guard.seconds_left() is None


def test_a_limit_below_present_use_fails_at_once():
    with pytest.raises(MemoryLimitError, match=r"'1MiB' .* is below the .* already holds"):
        MemoryGuard("1MiB")


@pytest.mark.parametrize("options", [{"limit": "8"}, {"limit": "automatic"}, {"limit": None, "kill": True}])
def test_bad_arguments_fail_at_once(options):
    with pytest.raises(ValueError, match=re.escape(repr(options["limit"]))):
        MemoryGuard(**options)


def test_require_names_a_limit_that_fits(simulation):
    with pytest.raises(MemoryLimitError, match="no room for the optimizer's state: that takes 800 MiB") as caught:
        MemoryGuard("1GiB").require(800 * MIB, "the optimizer's state")
    suggested = re.search(r'"(\w+)" would fit', str(caught.value))[1]
    assert parse_size(suggested) < 1500 * MIB
    MemoryGuard(suggested).require(800 * MIB, "the optimizer's state")


def test_require_knows_the_container(simulation):
    with pytest.raises(MemoryLimitError, match="all that the container can give: free 252 MiB"):
        MemoryGuard().require(2000 * MIB, "a batch")


def test_arrays_that_fill_the_machine_get_one_warning_with_the_cure(simulation, monkeypatch):
    monkeypatch.setattr(MemoryGuard, "_warned_of_full_machine", False)
    simulation.set(ours=1800)
    with pytest.warns(SafeTrainWarning, match="memory map.*float32") as caught:
        MemoryGuard().require(0, "training")
        MemoryGuard().require(0, "training")
    assert len(caught) == 1


@pytest.mark.parametrize("limit", ["auto", "100GiB"])
@pytest.mark.parametrize("step", [5, 60, 400])
def test_a_leak_is_stopped_just_before_the_container_is_full(simulation, step, limit):
    with pytest.raises(MemoryLimitError, match=r"is growing, and the container has .* left"):
        follow(simulation, MemoryGuard(limit), range(300, 2048, step))
    assert 2048 - simulation.mib["ours"] <= max(step, 64)


def test_auto_lets_one_large_load_after_another_through(simulation):
    follow(simulation, MemoryGuard(), [300, 1100, 1900, 1900])
    assert simulation.mib["ours"] == 1900


def test_auto_sits_out_pressure_from_another_program_until_it_grows_itself(simulation):
    guard = MemoryGuard()
    for neighbour in range(0, 1745, 8):
        simulation.set(neighbour=neighbour)
        follow(simulation, guard, [300, 304])
    with pytest.raises(MemoryLimitError):
        follow(simulation, guard, [330])


def test_auto_lets_a_real_cache_fill_nearly_all_of_a_container(container):
    import tensorflow as tf

    def read(dataset):
        container.set(limit=2048, ours=0, neighbour=2048 - 200)
        start, guard = limit_with_room_for(0), MemoryGuard()
        for count, _ in enumerate(dataset, start=1):  # noqa: B007
            container.set(ours=(memory_usage() - start) // MIB)
            time.sleep(0.011)
            guard.check()
        return count

    blocks = tf.data.Dataset.range(25).map(lambda i: tf.fill([MIB], tf.cast(i, "float32")))
    assert read(blocks.cache().repeat(3)) == 75
    with pytest.raises(MemoryLimitError, match="container"):
        read(blocks.repeat(20).cache())


def test_auto_lets_a_real_memory_map_fill_a_container(container, tmp_path):
    with open(tmp_path / "data", "wb") as file:
        file.truncate(256 * MIB)
    rows = np.memmap(tmp_path / "data", mode="r").reshape(32, -1)

    def read(keep):
        container.set(limit=2048, ours=0, neighbour=2048 - 200, cache=0)
        start, guard, kept = limit_with_room_for(0), MemoryGuard(), []
        for row in rows:
            row[::4096].sum()
            kept.append(keep(row))
            ours = (memory_usage() - start) // MIB
            container.set(ours=ours, cache=max(0, min(8 * len(kept), 200 - ours)))
            time.sleep(0.011)
            guard.check()
        return len(kept)

    assert read(keep=np.asarray) == 32
    with pytest.raises(MemoryLimitError, match="container"):
        read(keep=np.array)


def test_on_a_mac_the_guard_acts_on_the_footprint(mac):
    guard = MemoryGuard("8GiB")
    mac.footprint = 9216 * MIB
    with pytest.raises(MemoryLimitError, match="holds 9 GiB, over its limit of 8 GiB"):
        guard.check()


def test_steady_growth_forecasts_the_time_left(simulation):
    guard = MemoryGuard("1000MiB")
    follow(simulation, guard, [300 + second + 20 * (second % 3) for second in range(400)])
    assert guard.seconds_left() == pytest.approx(300, rel=0.1)


@pytest.mark.parametrize(
    "sizes",
    [[300] * 100, [*range(300, 600, 10), *[600] * 70], [300] * 60 + [700] * 40, [300, 700] * 50, [300, 400, 500]],
    ids=["flat", "warm-up", "one jump", "sawtooth", "too short"],
)
def test_other_growth_forecasts_nothing(simulation, sizes):
    guard = MemoryGuard("1000MiB")
    follow(simulation, guard, sizes)
    assert guard.seconds_left() is None


@given(start=st.integers(0, 400), step=st.integers(1, 190), rests=st.integers(0, 3))
def test_any_even_leak_is_caught_before_a_kill_limit(start, step, rests):
    forecast = LimitForecast(jumps=2)
    for used in np.repeat(range(start, 1000, step), rests + 1) * MIB:
        forecast.add(used, left=1000 * MIB - used, margin=200 * MIB)
        if forecast.about_to_hit(used, left=1000 * MIB - used):
            assert used > 600 * MIB
            return
    pytest.fail("the leak reached the limit")

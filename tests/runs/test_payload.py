import functools
import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safetrain.runs import payload
from safetrain.runs.payload import Payload, pack, unpack
from tests.memory.processes import MIB

SLICES = st.tuples(st.slices(40), st.slices(50), st.slices(60))
AXES = st.permutations([0, 1, 2])


@functools.cache
def cube(dtype):
    return np.arange(120_000).reshape(40, 50, 60).astype(dtype)


def send(value):
    stream = io.BytesIO()
    pack(value)[0].write(stream)
    size = stream.tell()
    stream.seek(0)
    return unpack(Payload.read(stream))[0], size


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("maps") / "data.npy"
    np.save(path, np.arange(120_000.0).reshape(40, 50, 60))
    return np.load(path, mmap_mode="r")


@settings(max_examples=40)
@given(SLICES | st.just(np.s_[::-1, :, 1:]), AXES, st.sampled_from(["f4", "M8[s]", "U6", "O", "i2,f8"]))
def test_any_view_of_any_array_arrives_equal_and_writable(slices, axes, dtype):
    array = cube(dtype)[slices].transpose(axes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(payload, "_CHUNK_BYTES", 10_000)
        (copy, again), _ = send((array, array))
    assert copy is again
    assert (copy.dtype, copy.flags.writeable) == (array.dtype, True)
    assert np.array_equal(copy, array)


@given(slices=SLICES, axes=AXES, view=st.sampled_from([np.asarray, np.asanyarray]))
def test_any_view_of_a_memory_map_travels_by_name(mapped, slices, axes, view):
    array = view(mapped[slices].transpose(axes))
    copy, size = send(send(array)[0])
    assert size < 1000
    assert type(copy) is type(array)
    assert np.array_equal(copy, array)


def test_a_writable_map_is_shared_and_not_truncated(tmp_path):
    original = np.memmap(tmp_path / "data", "int32", "w+", shape=(100,))
    original[0] = 7
    copy, _ = send(original)
    copy[1] = 8
    assert (copy[0], original[1], copy.filename) == (7, 8, original.filename)


def test_a_map_that_its_file_does_not_show_travels_by_value(mapped, tmp_path):
    private = np.load(mapped.filename, mmap_mode="c")
    private[0] = -1
    deleted = np.memmap(tmp_path / "data", "int32", "w+", shape=(100,))
    (tmp_path / "data").unlink()
    for array in (private, deleted, mapped + 1, mapped[[3, 1]]):
        assert np.array_equal(send(array)[0], array)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2]], ids=["contiguous", "strided"])
def test_a_large_array_is_copied_once(tmp_path, view):
    array = np.ones((1024, 2**16), "uint8")[view]
    tracemalloc.start()
    try:
        with open(tmp_path / "wire", "w+b") as wire:
            pack([array])[0].write(wire)
            wire.seek(0)
            assert tracemalloc.get_traced_memory()[1] < 5 * MIB
            unpack(Payload.read(wire))
        assert array.nbytes < tracemalloc.get_traced_memory()[1] < array.nbytes + MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_payload_that_is_cut_short_is_an_error(length):
    stream = io.BytesIO()
    pack(np.ones(MIB))[0].write(stream)
    with pytest.raises(EOFError):
        Payload.read(io.BytesIO(stream.getvalue()[:length]))

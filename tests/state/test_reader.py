"""The reader believes nothing that a file claims, and `safetrain inspect` shows what it found."""

import io
import json
import random
import shutil
import struct
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from safetrain import Checkpoint, CheckpointError, SafeTrainer, cli, load_weights
from safetrain.errors import SafeTrainWarning
from safetrain.state import archive, inspection
from safetrain.state.entries import Damaged
from tests.memory.processes import run_python
from tests.state.test_checkpoint_files import FORMATS, Box, saved_twice
from tests.zoo import assert_identical, classifier, data, linear

X, Y = data(16)
SAMPLE = FORMATS / "checkpoints-1" / "safetrain-fit1-00000002.npz"


def entries_of(path):
    with zipfile.ZipFile(path) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zipped(entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as opened:
        for name, content in entries.items():
            opened.writestr(name, content)
    return buffer.getvalue()


def npy(shape, descr="<f4", content=b""):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + content


def with_state(entries, text):
    return {
        **entries,
        "manifest.json": entries["manifest.json"].replace(b'"state": {', b'"state": {"x": %s, ' % text, 1),
    }


def with_claimed_size(entries):
    content = zipped(entries)
    at = content.index(b"PK\x01\x02") + 20
    return content[:at] + struct.pack("<II", 2**31, 2**31) + content[at + 8 :]


CLAIMS = {
    "claims to be float32": lambda entries: zipped({**entries, "arrays/19.npy": npy((2**40,))}),
    r"claims to be float32\[-1": lambda entries: zipped({**entries, "arrays/19.npy": npy((-1, -1), content=b"1234")}),
    "has the dtype object": lambda entries: zipped({**entries, "arrays/0.npy": npy((1,), "|O", b"12345678")}),
    "has the dtype .V0": lambda entries: zipped({**entries, "arrays/19.npy": npy((2**40,), "|V0")}),
    r"is said to be float32\[5, 8\]": lambda entries: zipped({**entries, "arrays/0.npy": entries["arrays/1.npy"]}),
    "is compressed": lambda entries: zipped({**entries, "manifest.json": b" " * 2**24}, zipfile.ZIP_DEFLATED),
    "entries claim 2,147": with_claimed_size,
    "nested more than 200": lambda entries: zipped(
        with_state(entries, b'["\\\\", "]\\"]", ' * 9999 + b"0" + b"]" * 9999)
    ),
    "used twice": lambda entries: zipped(with_state(entries, b'{"$": "array", "entry": "arrays/19.npy"}')),
    "cannot reshape": lambda entries: zipped(
        with_state(entries, b'{"$": "inline", "dtype": "<f8", "shape": [9999999999], "base64": ""}')
    ),
}


@pytest.mark.parametrize("fault", CLAIMS)
def test_a_false_claim_is_refused_before_anything_is_allocated(fault):
    (path := Path("claim.npz")).write_bytes(CLAIMS[fault](entries_of(SAMPLE)))
    tracemalloc.start()
    try:
        with pytest.raises(Damaged, match=fault):
            archive.Archive(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


ODD = [None, True, -1, 0, 2, 2**70, 1.5, float("inf"), "", "weights:0", "weights:-1", "arrays/0.npy", "O", "finfo"]
ODD += [[], [[]], [None], [2**40], {}, {"$": "tuple"}, {"$": "set", "items": [[]]}, {"$": "bytes", "base64": "AA=="}]


def spots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from spots(value[key])


def mutated(entries, rng):
    """Change the manifest or a header under sound checksums, or else any bytes of the zip."""

    def scrambled(content, start, stop):
        content = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(start, stop)] = rng.choice([rng.randrange(256), *b"\xff\x009(,'"])
        return bytes(content)

    if (way := rng.random()) < 0.7:
        manifest = json.loads(entries["manifest.json"])
        holder, key = rng.choice(list(spots(manifest)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD)
        return zipped({**entries, "manifest.json": json.dumps(manifest)})
    if way < 0.85:
        name = rng.choice(sorted(set(entries) - {"manifest.json"}))
        return zipped({**entries, name: scrambled(entries[name], 0, 80)})
    content = zipped(entries)
    return scrambled(content, rng.choice([0, content.index(b"PK\x01\x02")]), len(content))


@pytest.mark.parametrize("version", [1, 2])
def test_any_file_loads_or_is_a_checkpoint_error_that_changes_nothing(version, rounds=400):
    model, rng, outcomes = classifier(keras.layers.Dropout(0.3)), random.Random(version), set()
    if version == 2:
        stopper = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
        odd = Box([[np.float32(1)], tf.constant(1, tf.bfloat16), np.zeros(999), np.array([b"a"], object), {1: (2,)}])
        SafeTrainer(model, checkpoint_dir="run", track=odd).fit(X, Y, verbose=0, callbacks=[stopper])
    entries = entries_of(SAMPLE if version == 1 else "run/safetrain-fit1-00000001.npz")
    for _ in range(rounds):
        (path := Path("mutant.npz")).write_bytes(mutated(entries, rng))
        model.weights[0].assign(model.weights[0] + 1)
        before = model.get_weights()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = inspection.inspect(path)
            assert inspection.to_text(report) and json.dumps(report, allow_nan=False)
            try:
                outcomes.add(load_weights(model, path).name)
            except CheckpointError:
                outcomes.add("refused")
                assert_identical(model.get_weights(), before)
    assert outcomes == {"mutant.npz", "refused"}


def test_a_damaged_file_falls_back_inside_the_users_except():
    _, checkpoint, (_, newer) = saved_twice()
    newer.write_bytes(b"cut short" * 9)
    try:
        Path("missing").read_text()
    except OSError:
        with pytest.warns(SafeTrainWarning, match="Falling back"):
            assert checkpoint.restore() == 1


def test_numpys_scalars_and_small_arrays_keep_their_type_and_bits_and_take_no_entries():
    rng, bfloat16 = np.random.default_rng(0), tf.bfloat16.as_numpy_dtype
    kinds = [np.float16, np.float32, np.float64, np.complex64, np.int8, np.uint64, bfloat16, "M8[s]"]
    arrays = [np.frombuffer(rng.bytes(400), kind) for kind in kinds] + [np.array([True, False]), np.array(["", "é"])]
    state = [*map(list, arrays), [array[0] for array in arrays], [array[:2] for array in arrays], [np.array(1.0)]]
    path = Checkpoint("run", Box(state)).save(1)
    Checkpoint("run", box := Box()).restore()
    for ours, theirs in zip(box.state, state, strict=True):
        assert [(type(each), each.dtype, each.shape, each.tobytes()) for each in ours] == [
            (type(each), each.dtype, each.shape, each.tobytes()) for each in theirs
        ]
    assert box.state[-1][0].flags.writeable
    assert len(entries_of(path)) == 2  # the manifest, and Keras's global seed


def test_the_deepest_state_that_is_accepted_can_be_read():
    state = np.float32(1)
    for _ in range(50):
        state = {1: state}
    Checkpoint("run", Box(state)).save(1)
    assert Checkpoint("run", box := Box()).restore() == 1 and box.state == state
    (circle := []).append(circle)
    for deeper in ([state], circle):
        with pytest.raises(CheckpointError, match="holds itself, or is nested"):
            archive.check_storable(deeper)


def test_the_json_of_inspect_is_as_released_and_needs_no_tensorflow():
    shutil.copytree(SAMPLE.parent, "run")
    Path("run/safetrain-fit1-00000003.npz").write_bytes(b"cut short")
    code = "import sys; from safetrain import cli; print(cli.main(sys.argv[1:]), 'tensorflow' in sys.modules)"
    printed, ending = run_python("-c", code, "inspect", "--json", str(Path("run").absolute())).stdout.splitlines()
    report, at = json.loads(printed), {"epoch": 1, "step": 3, "steps": 6, "finished": None}
    assert ending == "1 False" and report["version"] == 1
    fit, loop = report["series"]
    assert report["run"] is None and all(file.pop("written") for each in (fit, loop) for file in each["files"])
    assert fit == {
        "name": "fit1",
        "newest": SAMPLE.name,
        "position": at,
        "history": {
            "accuracy": [0.25],
            "loss": [1.3147653341293335],
            "val_accuracy": [0.25],
            "val_loss": [1.5499858856201172],
        },
        "models": [],
        "variables": {
            "weights": {"count": 5, "bytes": 316},
            "optimizer 1": {"count": 10, "bytes": 612},
            "metrics": {"count": 4, "bytes": 16},
            "captured": {"count": 0, "bytes": 0},
        },
        "files": [
            {
                "name": SAMPLE.name,
                "bytes": SAMPLE.stat().st_size,
                "sound": True,
                "fault": None,
                "format": 1,
                "position": at,
            },
            {
                "name": "safetrain-fit1-00000003.npz",
                "bytes": 9,
                "sound": False,
                "fault": "it is damaged (File is not a zip file)",
                "format": None,
                "position": None,
            },
        ],
    }
    assert (loop["name"], loop["position"]) == ("loop", {"epoch": None, "step": None, "steps": 5, "finished": None})


def test_inspect_shows_a_fit_and_names_what_is_wrong(capsys):
    scorer = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(f1=np.float32(epoch / 2)))
    SafeTrainer(linear(), checkpoint_dir="run").fit(X, Y, epochs=2, verbose=0, callbacks=[scorer])
    assert cli.main(["inspect", "run"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "fit1: finished after epoch 2 models model weights 2 variables, 24 B" in text and "f1 0, 0.5" in text

    Path("run/safetrain-fit1-00000003.npz").write_bytes(zipped({"manifest.json": '{"format": 99}'}))
    assert cli.main(["inspect", "run"]) == 1 and "Upgrade safetrain" in capsys.readouterr().out
    with pytest.raises(CheckpointError, match="format 99"):
        load_weights(linear(), "run")
    assert cli.main(["inspect", "missing"]) == 2 and "No such file" in capsys.readouterr().err

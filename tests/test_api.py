"""Programs written against a release keep working: names and arguments may be added, never changed."""

import inspect
import operator
import subprocess
import sys

import keras
import pytest

import safetrain

SIGNATURES = {
    "SafeTrainer": "(model=None, *, train_step=None, eval_step=None, track=(), jit='auto', run_eagerly=False, "
    "max_traces=8, buckets=None, memory_limit='auto', checkpoint_dir=None, checkpoint_every='epoch', resume=True, "
    "seed=None, micro_batch_size='auto', rewrite=True)",
    "SafeTrainer.predict": "(self, x, batch_size=None, verbose='auto', steps=None, callbacks=None, *, out=None)",
    "SafeTrainer.iter_predict": "(self, x, batch_size=None, steps=None)",
    "SafeTrainer.snapshot": "(self)",
    "SafeTrainer.restore": "(self, snapshot)",
    "SafeTrainer.close": "(self)",
    "safe_dataset": "(x, y=None, sample_weight=None, *, batch_size=32, shuffle=False, seed=None, drop_remainder=False)",
    "shards": "(parts)",
    "step": "(fn=None, *, signature=None, static=(), max_traces=8, jit=False)",
    "StateBuffer.__init__": "(self, shape, *, length, dtype='float32', **kwargs)",
    "safe_sparse_map": "(dataset, sparse, *, batch_size, dense=None, sequence=False, repeats='count', dtype='float32')",
    "MemoryGuard": "(limit='auto', *, kill=False)",
    "memory_usage": "()",
    "Checkpoint": "(directory=None, track=())",
    "Checkpoint.range": "(self, stop)",
    "Checkpoint.save": "(self, step)",
    "Checkpoint.restore": "(self)",
    "load_weights": "(model, path)",
    "patch": "(**trainer_options)",
    "cleanup": "()",
    "run_scope": "(fn=None)",
    "isolated": "(fn=None, *, memory_limit=None, timeout=None, restarts=0)",
    "diagnose": "(fn, *, rounds=12)",
}
ERRORS = ["SafeTrainError", "TraceError", "RetraceError", "MemoryLimitError", "CheckpointError"]


def spelled(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_as_released(name):
    assert spelled(operator.attrgetter(name)(safetrain)) == SIGNATURES[name]


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"])
def test_a_method_has_the_arguments_of_keras(name):
    ours = (
        spelled(getattr(safetrain.SafeTrainer, name)).replace(", drop_remainder=False", "").replace(", *, out=None", "")
    )
    assert ours == spelled(getattr(keras.Model, name))


def test_every_public_name_is_pinned():
    assert set(safetrain.__all__) == {name.split(".")[0] for name in SIGNATURES} | {*ERRORS, "Diagnosis"}
    assert all(issubclass(getattr(safetrain, name), safetrain.SafeTrainError) for name in ERRORS)
    assert spelled(safetrain.callbacks.per_block) == "(callback)"
    assert safetrain.testing.assert_no_leak and safetrain.callbacks.MemoryGuardCallback


def test_importing_loads_no_tensorflow():
    code = "import sys, safetrain; safetrain.MemoryGuard(); safetrain.isolated; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

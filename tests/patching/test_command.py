"""`safetrain run --patch`, on real scripts in real processes."""

import functools
import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from safetrain.patching.imports import when_imported

ROOT = Path(__file__).parents[2]


def command(*words, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), environment.pop("PYTHONPATH", "")]))
    run = [sys.executable, "-m", "safetrain", *words]
    return subprocess.run(run, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path, **environment})


def test_a_script_without_keras_loads_none_and_sees_nothing_of_ours():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("THEIRS = True")
    Path("plain.py").write_text(
        "import os, sys, sitecustomize\n"
        "print(sitecustomize.THEIRS, {'keras', 'tensorflow', 'numpy'} & set(sys.modules), sys.argv, __name__)\n"
        "print('startup' in os.environ['PYTHONPATH'] + str(sys.path), 'SAFETRAIN_PATCH' in os.environ)"
    )
    ran = command("run", "--checkpoint-dir", "run", "plain.py", "-m", "1", PYTHONPATH="site")
    assert ran.stdout == "True set() ['plain.py', '-m', '1'] __main__\nFalse False\n"


def test_a_crash_keeps_its_traceback_and_code_and_still_gets_its_report():
    Path("crash.py").write_text("raise SystemExit(7) if __import__('sys').argv[1:] else KeyError('mine')")
    ran = command("run", "--report", "page.html", "crash.py")
    assert ran.stderr == subprocess.run([sys.executable, "crash.py"], capture_output=True, text=True).stderr
    assert "exit code 1" in Path("page.html").read_text()
    assert command("run", "--patch", "crash.py", "exit").returncode == 7


@pytest.mark.parametrize("words", [["run"], ["run", "--patch"], ["doctor"]], ids=" ".join)
def test_a_module_runs_as_under_python(words):
    Path("jobs/train").mkdir(parents=True)
    Path("jobs/sizes.py").write_text("ROWS = 3")
    Path("jobs/train/__main__.py").write_text(
        "import sys\nfrom ..sizes import ROWS\nprint(ROWS, __name__, sys.argv[1:])"
    )
    assert command(*words, "-m", "jobs.train", "--rows", "4").stdout.startswith("3 __main__ ['--rows', '4']")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "json.nothing"], "no module 'json.nothing'"),
        (["-m", "nowhere"], "no module 'nowhere'"),
        (["-m"], "name the module"),
        (["--checkpoint-dir", "job.py/run", "job.py"], "nothing can be written"),
        (["--checkpoint-dir", "run", "--checkpoint-every", "often", "job.py"], "10min"),
        (["--checkpoint-every", "5", "job.py"], "without --checkpoint-dir"),
        (["--report", "missing/page.html", "job.py"], "can't write"),
        (["--resume", "anyway", "job.py"], "without --checkpoint-dir"),
        (["--set", "jit", "job.py"], "isn't NAME=VALUE"),
        (["--set", "resume=False", "job.py"], "option of its own: --resume"),
        pytest.param(["--set", "jit=never", "job.py"], "`jit` must be", marks=pytest.mark.slow),
        (["--checkpoint-dir", "newer", "job.py"], "Upgrade safetrain"),
    ],
)
def test_bad_input_fails_before_the_script_starts(words, message):
    Path("job.py").write_text("print('started')")
    Path("newer").mkdir()
    Path("newer/safetrain-seed.json").write_text('{"format": 99}')
    ran = command("run", *words)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert message in ran.stderr


def test_a_directory_seeds_an_unseeded_script_as_it_did_at_first():
    Path("draw.py").write_text("import random, numpy; print(random.random(), numpy.random.random())")
    Path("run").mkdir()
    Path("run/safetrain-seed.json").write_text('{"format": 1, "seed": 0}')
    assert command("run", "--checkpoint-dir", "run", "draw.py").stdout == "0.8444218515250481 0.5488135039273248\n"
    first, again, other = (command("run", "--checkpoint-dir", name, "draw.py").stdout for name in "aab")
    assert first == again != other


def test_a_directory_fixes_the_hash_seed_unless_the_user_has():
    Path("order.py").write_text("print(list(set('abcdefghijklmnop')))")
    first, again = (command("run", "--checkpoint-dir", "run", "order.py", PYTHONHASHSEED="random") for _ in range(2))
    own = [command("run", "--checkpoint-dir", name, "order.py", PYTHONHASHSEED="1").stdout for name in "ab"]
    assert first.stdout == again.stdout != own[0] == own[1]


CHANGED = """
import os, sys, keras, numpy as np
from safetrain.patching.router import KeptTrainer
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(float(sys.argv[1])), "mse")
model.fit(np.ones((4, 2)), np.ones(4), epochs=int(sys.argv[2]), verbose=0)
print(int(model.optimizer.iterations), model.optimizer.learning_rate.numpy(), KeptTrainer.of(model).plan)
"""


@pytest.mark.slow
def test_a_changed_script_is_refused_in_a_few_lines_and_goes_on_or_starts_afresh_as_they_say():
    def run(*options, rate, epochs):
        return command("run", "--checkpoint-dir", "run", *options, "train.py", rate, epochs)

    Path("train.py").write_text(CHANGED)
    assert "because jit=False" in run("--set", "jit=false", "--set", "max-traces=4", rate="0.5", epochs="2").stdout
    refused = run(rate="0.25", epochs="3")
    said = refused.stderr[refused.stderr.index("safetrain: ") :].splitlines()
    assert refused.returncode == 1 and "Traceback" not in refused.stderr and len(said) == 3
    assert "learning rate is 0.5" in said[0] and "--resume anyway" in said[1] and "--resume afresh" in said[2]
    going_on = run("--resume", "anyway", rate="0.25", epochs="3")
    assert going_on.stdout.startswith("3 0.25") and "resuming after epoch 2" in going_on.stderr
    assert run("--resume", "afresh", rate="0.125", epochs="1").stdout.startswith("1 0.125")
    assert "finished after epoch 3" in command("inspect", str(next(Path("run").glob("earlier-*")))).stdout


SCRIPT = """
import os, sys
os.environ["KERAS_BACKEND"] = "tensorflow"
import numpy as np
import tensorflow as tf
from tensorflow import keras

def die(epoch, logs):
    if epoch == 1 and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)

x = np.random.normal(size=(32, 4))
model = type("<script>", (keras.Sequential,), {})([keras.Input((4,)), keras.layers.Dense(1)], name="a>b")
model.compile("adam", "mse")
model.fit(x, x[:, 0], epochs=2, verbose=0)
model.fit(x, x[:, 0], epochs=3, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=die)])
model.test_on_batch(x, x[:1, 0])
print(model.get_weights()[0].tolist())
"""


@pytest.mark.slow
def test_an_unedited_script_that_is_killed_ends_as_a_calm_run_does_and_has_a_page():
    Path("train.py").write_text(SCRIPT)
    words = "run", "--checkpoint-dir", "run", "--report", "page.html", "train.py"
    assert command(*words, KERAS_BACKEND="jax").returncode == 128 + 9
    resumed = command(*words)
    assert "already finished" in resumed.stderr
    assert "resuming after epoch 1" in resumed.stderr
    page = Path("page.html").read_text()
    assert "a&gt;b" in page
    assert "<script" not in page
    assert "Steps run on the graph" in page
    assert "&lt;script&gt;.test_on_batch" in page
    for path in Path("run").glob("*.npz"):
        path.unlink()
    assert command(*words).stdout == resumed.stdout != ""


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_wait_for_an_import_gets_on_with_a_hook_whose_loader_is_of_the_old_kind(ours_first, monkeypatch, recwarn):
    class Hook:
        """As MLflow's, it asks the other finders, and hands back a loader that has only `load_module`."""

        is_busy = False

        def find_spec(self, name, *_):
            if name == "awaited" and not self.is_busy:
                self.is_busy = True
                spec, self.is_busy = importlib.util.find_spec(name), False
                spec.loader = types.SimpleNamespace(load_module=functools.partial(self.load, spec.loader))
                return spec

        def load(self, loader, name):
            loader.load_module(name).is_hooked = True

    Path("awaited.py").write_text("value = 7")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    seen = []
    steps = [
        lambda: when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value)),
        lambda: sys.meta_path.insert(0, Hook()),
    ]
    for step in steps if ours_first else steps[::-1]:
        step()
    assert importlib.import_module("awaited").is_hooked and seen == [7]
    del sys.modules["awaited"]


def test_the_notebooks_extension_waits_for_keras():
    code = (
        "import os, sys, safetrain; safetrain.load_ipython_extension(None); assert 'keras' not in sys.modules\n"
        "import keras, numpy; from safetrain.patching.router import KeptTrainer\n"
        "def is_ours(): (m := keras.Sequential([keras.layers.Dense(1)])).predict_on_batch(numpy.ones((1, 1)))"
        "; return KeptTrainer.of(m) is not None\n"
        "print(is_ours()); safetrain.unload_ipython_extension(None); print(is_ours())"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert ran.stdout.split() == ["True", "False"]

"""All that a fit consumed is compared, and nothing that its objects merely hold.

Each case is a piece of a script, which defines `callbacks` or `x`, with `{}` where an edit goes.
"""

import sys
import textwrap
import tracemalloc
import types
from pathlib import Path

import keras
import numpy as np
import pytest

from safetrain import CheckpointError, SafeTrainer
from safetrain.fingerprints import values
from safetrain.resume import python_state, start_weights
from tests.resume.whole import Start, X, Y, refused, undisturbed
from tests.zoo import assert_identical, linear, reseed

pytestmark = pytest.mark.slow

PRELUDE = """
import argparse, collections, dataclasses, datetime, functools, itertools, logging, os, pathlib, random, time, uuid
import keras, numpy as np, pandas as pd, tensorflow as tf
from keras.callbacks import *
callbacks, x, y = [], X, Y
class Pages(keras.utils.PyDataset):
    def __init__(self, **held):
        super().__init__()
        vars(self).update(held)
    def __len__(self):
        return 4
def rows(*columns):
    return tf.data.Dataset.from_tensor_slices(columns or (X, Y))
"""


def load(source):
    reseed()
    namespace = {"__name__": "script", "X": X.copy(), "Y": Y.copy(), "model": linear()}
    Path(name := f"script_{len(list(Path().glob('script_*')))}.py").write_text(PRELUDE + textwrap.dedent(source))
    exec(compile(Path(name).read_text(), Path(name).absolute(), "exec"), namespace)
    return types.SimpleNamespace(**namespace)


def fit(source, epochs=1):
    script = load(source)
    y = script.y if isinstance(script.x, np.ndarray) else None
    trainer = SafeTrainer(script.model, checkpoint_dir="run")
    trainer.fit(script.x, y, epochs=epochs, steps_per_epoch=4, shuffle=False, callbacks=script.callbacks, verbose=0)


FOLDERS = """
for name, rate in dict(fast=0.2, also_fast=0.2, slow=0.1).items():
    os.makedirs(name, exist_ok=True)
    np.save(name + "/0.npy", [rate])
"""
FROM_A_FOLDER = (
    "callbacks = [LearningRateScheduler(lambda e: float(np.load(os.path.join(rates_dir, '%d.npy' % 0))[0]))]"
)

MATTERS = {
    "a test turned round": ("callbacks = [LearningRateScheduler(lambda e: 0.1 if {} e else 0.2)]", "", "not"),
    "a keyword": (
        "callbacks = [LearningRateScheduler(lambda e: float(np.clip(0.1, **dict({}=1))))]",
        "a_min=0, a_max",
        "a_max=2, a_min",
    ),
    "milestones in a text": (
        "at = {!r}\ncallbacks = [LearningRateScheduler(lambda e: 0.1 ** sum(e >= int(k) for k in at.split(',')))]",
        "0,100000",
        "1,100000",
    ),
    "a setting that looks like a job's name": (
        "kind = {!r}\ncallbacks = [LearningRateScheduler(lambda e: 0.1 if kind.startswith('flat') else 0.2)]",
        "flat_1000",
        "step_1000",
    ),
    "a date in a callback that saves too": (
        """
        class Own(Callback):
            since, out = {!r}, "own-" + uuid.uuid4().hex
            def on_epoch_end(self, epoch, logs):
                target = self.out + ".weights.h5"
                self.model.save_weights(target)
                self.model.optimizer.learning_rate = 0.1 if self.since < "2021-01-01" else 0.2
        callbacks = [Own()]
        """,
        "2020-01-31",
        "2022-01-31",
    ),
    "a weight's path, spelled out": (
        "def zero(*_): [w.assign(w * 0) for w in model.weights if w.path.endswith({!r})]\n"
        "callbacks = [LambdaCallback(on_epoch_end=zero)]",
        "e/bias",
        "e/kernel",
    ),
    "a monitor with a slash": (
        "add = LambdaCallback(on_epoch_end=lambda e, logs: logs.update({{'f1/a': e, 'f1/b': -e}}))\n"
        "callbacks = [add, EarlyStopping({!r}, mode='max')]",
        "f1/a",
        "f1/b",
    ),
    "a file that a schedule reads": (
        "np.save('rates.npy', [{}])\ncallbacks = [LearningRateScheduler(lambda e: float(np.load('rates.npy')[0]))]",
        0.1,
        0.2,
    ),
    "a file that a schedule reads, beside a path that begins with a field": (
        "np.save('rates.npy', [{}])\ncallbacks = [LearningRateScheduler(lambda e: float(np.load('rates.npy')[0])),"
        " ModelCheckpoint('{{epoch}}.weights.h5', save_weights_only=True)]",
        0.1,
        0.2,
    ),
    "a file that a schedule finds in a folder": (
        FOLDERS + "np.save('fast/0.npy', [{}])\n"
        "callbacks = [LearningRateScheduler(lambda e: float(np.load(next(pathlib.Path('fast').iterdir()))[0]))]",
        0.1,
        0.2,
    ),
    "a file that a schedule reads, of the kind that it writes": (
        "np.save('rates.npy', [{}])\n"
        "rate = lambda e: np.save(f'{{e}}.npy', e) or float(np.load('rates.npy')[0])\n"
        "callbacks = [LearningRateScheduler(rate)]",
        0.1,
        0.2,
    ),
    "a text file in the folder that the model is saved to": (
        FOLDERS + "np.savetxt('fast/rate', [{}])\nrate = lambda e: float(np.loadtxt(os.path.join('./fast', 'rate')))\n"
        "callbacks = [LearningRateScheduler(rate), TensorBoard('./fast')]",
        0.1,
        0.2,
    ),
    "a file that is opened for updating, and only read": (
        "open('rate', 'w').write('{}')\n"
        "callbacks = [LearningRateScheduler(lambda e: float(open('ra' + str('te'), 'r+').read()))]",
        0.1,
        0.2,
    ),
    "a folder that the environment names": (
        FOLDERS + "os.environ['RATES'] = {!r}\n" + FROM_A_FOLDER.replace("rates_dir", "os.environ['RATES']"),
        "./fast",
        "./slow",
    ),
    "a module that a schedule imports": (
        """
        import importlib, sys
        pathlib.Path("late_rates.py").write_text("RATE = {}")
        sys.modules.pop("late_rates", None), importlib.invalidate_caches()
        def rate(epoch):
            sys.path.insert(0, os.getcwd())
            import late_rates
            sys.path.pop(0)
            return late_rates.RATE
        callbacks = [LearningRateScheduler(rate)]
        """,
        0.1,
        0.25,
    ),
    "the folder that a schedule reads": (FOLDERS + "rates_dir = {!r}\n" + FROM_A_FOLDER, "./fast", "./slow"),
    "the folder that a schedule spells out": (FOLDERS + FROM_A_FOLDER.replace("rates_dir", "{!r}"), "./fast", "./slow"),
    "a date that picks a PyDataset's later rows": (
        """
        Pages.__getitem__ = lambda self, at: (X[at::4] * (at < 3 or max(self.days) > "2021-01-01"), Y[at::4])
        x = Pages(days=[{!r}])
        """,
        "2020-01-31",
        "2022-01-31",
    ),
    "a default": ("def rate(epoch, lr, by={}): return lr * by\ncallbacks = [LearningRateScheduler(rate)]", 1.0, 0.5),
    "a partial": (
        "def rate(by, e): return by\ncallbacks = [LearningRateScheduler(functools.partial(rate, {}))]",
        0.1,
        0.2,
    ),
    "a dict for a helper": (
        "c = dict(rate={}, name='a')\ndef of(config): return config['rate']\n"
        "callbacks = [LearningRateScheduler(lambda e: of(c))]",
        0.1,
        0.2,
    ),
    "the environment": (
        "os.environ['RATE'] = '{}'\ncallbacks = [LearningRateScheduler(lambda e: float(os.environ['RATE']))]",
        0.1,
        0.2,
    ),
    "Keras's schedule": (
        "cosine = keras.optimizers.schedules.CosineDecay(0.1, {})\n"
        "callbacks = [LearningRateScheduler(lambda e: float(cosine(e)))]",
        9,
        8,
    ),
    "a table of rates": (
        "rates = np.linspace(0.1, {}, 99)\ncallbacks = [LearningRateScheduler(lambda e: rates[e])]",
        0,
        1,
    ),
    "a base class and a property": (
        """
        class Base(Callback):
            @property
            def rate(self): return {}
            def on_epoch_end(self, epoch, logs): self.model.optimizer.learning_rate = self.rate
        class Own(Base):
            def on_epoch_end(self, epoch, logs): super().on_epoch_end(epoch, logs)
        callbacks = [Own()]
        """,
        0.1,
        0.2,
    ),
    "a layer's own method": (
        """
        class Gate(keras.layers.Layer):
            gain = 1.0
            def open(self, gain): self.gain = gain
            def call(self, x): return x * self.gain
        model = keras.Sequential([model, Gate()])
        model.compile("sgd", "mse")
        callbacks = [LambdaCallback(on_epoch_end=lambda *_: [each.open({}) for each in model.layers[1:]])]
        """,
        2.0,
        3.0,
    ),
    "a log that another acts on": (
        "add = LambdaCallback(on_epoch_end=lambda e, logs: logs.update(f1={}))\n"
        "callbacks = [add, EarlyStopping('f1', mode='max')]",
        "e",
        "-e",
    ),
    "a value that the data reads": (
        """
        state = dict(noise=0.0)
        Pages.__getitem__ = lambda self, at: (X[at::4] + state["noise"], Y[at::4])
        x, callbacks = Pages(), [LambdaCallback(on_epoch_end=lambda *_: state.update(noise={}))]
        """,
        0.1,
        0.2,
    ),
    "a saver's mode": (
        "callbacks = [ModelCheckpoint('best.keras', 'loss', save_best_only=True, mode={!r})]",
        "min",
        "max",
    ),
    "a variable in the loss": (
        "beta = tf.Variable({})\nmodel.compile('sgd', lambda y, p: beta * (y - p[:, 0]) ** 2)",
        1.0,
        2.0,
    ),
    "the weights of a network in the loss": (
        """
        (judge := keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])).weights[0].assign([[1, {}]])
        model.compile("sgd", lambda y, p: judge(p) ** 2)
        """,
        1,
        2,
    ),
    "a variable that a pipeline reads": (
        "scale = tf.Variable({})\n"
        "x = rows().batch(4).enumerate().map(lambda n, b: (b[0] * scale ** tf.cast(n // 3, 'float32'), b[1]))",
        1.0,
        2.0,
    ),
    "the wiring of like layers": (
        """
        a, b, inputs = keras.layers.Dense(1), keras.layers.Dense(1), keras.Input((5,))
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.a, self.b = a, b
            def call(self, x):
                first, second = self.a(x), self.b(x)
                return {}
        (model := Net()).compile("sgd", "mse")
        """,
        "first - second",
        "second - first",
    ),
    "an op of a functional model that runs eagerly": (
        "model = keras.Model(inputs := keras.Input((5,)), model(inputs) * {})\n"
        "model.compile('sgd', 'mse', run_eagerly=True)",
        1.0,
        2.0,
    ),
    "two labels swapped in a pipeline": ("Y[[8, 9]] = {}\nx = rows().batch(4)", (5, 6), (6, 5)),
    "a lookup table": (
        """
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list("ab"), {}), 0.0)
        x = rows(X, ["c"] * 8 + list("ab") * 4).map(lambda x, name: (x, table.lookup(name))).batch(4)
        """,
        [0.0, 1.0],
        [1.0, 0.0],
    ),
    "a padding value": ("x = rows().padded_batch(4, ([5], []), ({}, 0.0))", 0.0, 1.0),
    "a late row behind from_generator": (
        """
        Y[-1] = {}
        def read(): yield from zip(X, Y)
        x = tf.data.Dataset.from_generator(read, output_signature=rows().element_spec).batch(4)
        """,
        5,
        6,
    ),
    "a generator's argument": (
        "x = (lambda by: ((X[at::4] * by ** (at // 3), Y[at::4]) for at in range(4)))({})",
        1,
        2,
    ),
    "a file that only the first batch shows": (
        """
        np.save("part0.npy", X[:4] * {})
        Pages.__getitem__ = lambda self, at: (np.load("part" + str(at * 0) + ".npy"), Y[:4])
        x = Pages()
        """,
        1,
        2,
    ),
    "a label in a PyDataset's frame": (
        """
        Y[-1] = {}
        Pages.__getitem__ = lambda self, at: (X[at::4], self.frame.label.values[at::4])
        x = Pages(frame=pd.DataFrame(dict(label=Y, name=list("abcd") * 4)))
        """,
        5,
        6,
    ),
    "one byte of a large file": (
        """
        pathlib.Path("rows.bin").write_bytes(bytes(9_000_001) + bytes([{}]) + bytes(9_000_002))
        x = tf.data.FixedLengthRecordDataset("rows.bin", 4).map(lambda _: (X[0], Y[0])).batch(4)
        """,
        1,
        2,
    ),
}


@pytest.mark.filterwarnings("ignore:This fit can be resumed.*(a generator can|has the stateful op)")
@pytest.mark.parametrize("case", MATTERS)
def test_an_edit_that_matters_is_refused_and_the_script_as_it_was_is_not(case, capsys):
    source, first, second = MATTERS[case]
    fit(source.format(first))
    with pytest.raises(CheckpointError, match="another run"):
        fit(source.format(second))
    fit(source.format(first))
    assert "already finished" in capsys.readouterr().err


HARMLESS = {
    "a held folder with the same files": (
        FOLDERS + "rates_dir = {!r}\n" + FROM_A_FOLDER,
        ("./fast",),
        ("./also_fast",),
    ),
    "a spelled folder with the same files": (
        FOLDERS + FROM_A_FOLDER.replace("rates_dir", "{!r}"),
        ("./fast",),
        ("./also_fast",),
    ),
    "a file that only a logger reads, beside a schedule": (
        "pathlib.Path('note').write_text({!r})\nshow = lambda *_: print(open('no' + str('te')).read())\n"
        "callbacks = [LearningRateScheduler(lambda e: 0.1), LambdaCallback(on_epoch_end=show)]",
        ("one",),
        ("two",),
    ),
    "a model that the script saves anew, and a callback loads": (
        """
        parts = [keras.Input((1,), name="in"), keras.layers.Dense(1, kernel_initializer="ones", name="out")]
        keras.Sequential(parts, name="teacher").save("teacher.keras"), time.sleep({})
        callbacks = [LearningRateScheduler(lambda e: 0.1 / len(keras.saving.load_model("teacher.keras").weights))]
        """,
        (1,),
        (0,),
    ),
    "a file that is read, and written when the fit ends": (
        """
        state, unread = pathlib.Path("meta") / "state", {}
        if not state.exists():
            state.parent.mkdir(), state.write_text("new")
        ending = LambdaCallback(on_train_end=lambda _: state.write_text("done"))
        callbacks = [LearningRateScheduler(lambda e: 0.1 * bool((state.parent / "state").read_text())), ending]
        """,
        (1,),
        (2,),
    ),
    "a tally that a schedule keeps in a file": (
        """
        def rate(epoch):
            tally = pathlib.Path("tally" + str(0))
            tally.write_text(str(epoch) + (tally.read_text() if epoch else ""))
            return 0.1 / len(tally.read_text())
        callbacks, unread = [LearningRateScheduler(rate)], {}
        """,
        (1,),
        (2,),
    ),
    "prints in a schedule": (
        """
        name, verbose = uuid.uuid4().hex, {}
        def rate(epoch, lr):
            if verbose:
                print(f"{{name}}: {{float(lr):.3f}}")
            {}
            return lr * 0.9
        callbacks = [LearningRateScheduler(rate)]
        """,
        (False, ""),
        (True, "logging.info('epoch %s', epoch)"),
    ),
    "a time limit that saves under a run's name": (
        """
        class Limit(Callback):
            def __init__(self):
                super().__init__()
                self.name, self.deadline, self.at = {!r}, time.monotonic() + 3600, datetime.datetime.now()
            def on_epoch_end(self, epoch, logs):
                self.model.save_weights(self.name + ".weights.h5")
                self.model.stop_training = time.monotonic() > self.deadline or self.at.year < 0
        callbacks = [Limit()]
        """,
        ("baseline",),
        ("second-try",),
    ),
    "a new id that a helper saves under, and a best file that is loaded again": (
        """
        def keep(model, label):
            model.save_weights(f"{{label}}.weights.h5")
        class Own(Callback):
            tag, best = "try-" + uuid.uuid4().hex[:8] + "1234", "best.weights.h5"
            def on_epoch_end(self, epoch, logs):
                keep(self.model, self.tag)
                self.model.load_weights(self.best)
        callbacks = [ModelCheckpoint("best.weights.h5", save_weights_only=True), Own()]
        """,
        (),
        (),
    ),
    "a check that only raises": (
        """
        losses = []
        def note(epoch, logs):
            losses.append(logs["loss"])
            if logs["loss"] > {}:
                raise ValueError("it diverges")
        callbacks = [LambdaCallback(on_epoch_end=note)]
        """,
        (1e8,),
        (1e9,),
    ),
    "a report with the model": (
        "callbacks = [LambdaCallback(on_epoch_end=lambda *_: print({}))]",
        ("1",),
        ("model.predict(X, verbose=0).mean(), model.optimizer.learning_rate",),
    ),
    "tf.print and an assertion in the model": (
        """
        class Loud(keras.layers.Layer):
            def call(self, x):
                {}
                return x
        (model := keras.Sequential([model, Loud()])).compile("sgd", "mse")
        """,
        ("pass",),
        ("tf.print('x', x[0]); tf.debugging.assert_less(x, 1e9); x = tf.debugging.check_numerics(x, 'bad')",),
    ),
    "a PyDataset's config, log, cache and unseeded order": (
        """
        def read(self, at):
            with open(self.log, "a") as log:
                log.write("read")
            if at not in self.cache:
                self.cache[at] = X[self.order[at::4]] * self.config.scale, Y[self.order[at::4]]
            return self.cache[at]
        Pages.__getitem__ = read
        config = argparse.Namespace(scale=2, epochs={}, tags=dict(a=set("cat")))
        x = Pages(log="reads.log", cache=dict(), config=config, order=np.random.default_rng().permutation(16))
        """,
        (1,),
        (2,),
    ),
    "an unseeded augmentation": (
        "np.random.seed(); Pages.__getitem__ = lambda self, at: (X[at::4] + np.random.rand(), Y[at::4]); x = Pages()",
        (),
        (),
    ),
    "statistics summed in another order": (
        """
        (scale := keras.layers.Normalization()).adapt(np.random.default_rng({}).permutation(X - X.mean(0)))
        x = rows().batch(4).map(lambda x, y: (scale(x), y))
        """,
        (1,),
        (2,),
    ),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_an_edit_that_doesnt_matter_makes_no_other_run(case, capsys):
    source, first, second = HARMLESS[case]
    fit(source.format(*first))
    fit(source.format(*second))
    fit(source.format(*second), epochs=2)
    said = capsys.readouterr().err
    assert "already finished" in said and "resuming after epoch 1" in said and "anew" not in said


STREAMS = {
    "a generator": "x = (lambda at: ((X[(at := at + 1) % 3 :: 4], Y[at % 3 :: 4]) for _ in itertools.count()))(0)",
    "an iterator": """
        class Batches:
            at = 0
            def __iter__(self): return self
            def __next__(self):
                self.at += 1
                return X[self.at % 3 :: 4], Y[self.at % 3 :: 4]
        x = Batches()
        """,
    "from_generator": """
        count = 0
        def read():
            global count
            while True:
                count += 1
                yield X[count % 15], Y[count % 15]
        x = tf.data.Dataset.from_generator(read, output_signature=rows().element_spec).batch(4)
        """,
}


@pytest.mark.filterwarnings("ignore:This fit can be resumed.*(a generator can|has the stateful op)")
@pytest.mark.parametrize("case", STREAMS)
def test_a_stream_that_a_restored_fit_hasnt_moved_on_makes_the_next_no_other_run(case):
    def script(start):
        own = load(STREAMS[case])
        for _ in range(2):
            start.fit(own.model, own.x, steps_per_epoch=2, epochs=2)

    Start(kill_at=3)(script)
    (again := Start())(script)
    assert again.epochs == [1]


def test_every_byte_of_an_array_counts():
    def script(start, row):
        x = np.zeros((3000, 1000), "float32")
        x[row, 999] = 1
        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        start.fit(model, x, x[:, 0], epochs=1, batch_size=3000)

    unsampled = sorted(set(range(3000)) - set(values.sample_rows(range(3000), 4004)))
    Start()(script, unsampled[0])
    with refused("data's `x` is different"):
        Start()(script, unsampled[1])


KEPT = {
    "a global, a named tuple and a duration": """
        Row, count, kept = collections.namedtuple("Row", "loss time"), 0, []
        def note(epoch, logs):
            global count
            count += 1
            kept.append(Row(logs["loss"], datetime.timedelta(count)))
        callbacks = [LambdaCallback(on_epoch_end=note)]
        def result(): return [(each.loss, each.time.days) for each in kept]
        """,
    "a history of its own, and a subclass of Keras's": """
        class Own(ReduceLROnPlateau):
            def on_train_begin(self, logs=None):
                super().on_train_begin(logs)
                self.history = dict()
            def on_epoch_end(self, epoch, logs):
                super().on_epoch_end(epoch, logs)
                self.history.setdefault("rate", []).append(float(self.model.optimizer.learning_rate))
        callbacks = [Own("loss", patience=1, min_delta=9)]
        def result(): return callbacks[0].history
        """,
    "iterators": """
        rates, numbers = iter([0.1, 0.05, 0.02, 0.01]), itertools.count(1)
        callbacks = [LearningRateScheduler(lambda epoch: next(rates) / next(numbers))]
        def result(): return next(numbers)
        """,
    "a PyDataset's global counter": """
        reads = 0
        def read(self, at):
            global reads
            reads += 1
            return X[at::4] * reads / 9, Y[at::4]
        Pages.__getitem__, x = read, Pages()
        def result(): return reads
        """,
    "an installed helper": """
        from installed import Meter, TOTALS, add
        meter = Meter()
        callbacks = [LambdaCallback(on_epoch_end=lambda epoch, logs: (meter.update(logs["loss"]), add(epoch)))]
        def result(): return meter.count, meter.total, list(TOTALS)
        """,
    "a pruner's study": """
        import optuna
        trial = (study := optuna.create_study()).ask()
        callbacks = [LambdaCallback(on_epoch_end=lambda epoch, logs: trial.report(logs["loss"], epoch))]
        def result(): return study.trials[0].intermediate_values
        """,
    "bars and figures, which are no state": """
        from matplotlib.figure import Figure
        from tqdm.keras import TqdmCallback
        class Plot(Callback):
            def on_epoch_end(self, epoch, logs):
                self.figure = Figure()
                self.inner = keras.Model(self.model.inputs, self.model.outputs)
        callbacks = [Plot(), TqdmCallback(verbose=1)]
        def result(): return 0
        """,
}
INSTALLED = """
TOTALS = []
def add(value):
    TOTALS.append(value)
class Meter:
    count = total = 0
    def update(self, value):
        self.count, self.total = self.count + 1, self.total + value
"""


@pytest.mark.parametrize("case", KEPT)
def test_whatever_has_changed_within_a_callbacks_reach_comes_back(case, monkeypatch):
    def script(start):
        monkeypatch.delitem(sys.modules, "installed", raising=False)
        own = load(KEPT[case])
        return start.fit(own.model, own.x, epochs=4, callbacks=own.callbacks), own.result()

    Path("site-packages").mkdir()
    Path("site-packages/installed.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    Start(kill_at=3)(script)
    expected = undisturbed(script)
    for epochs in ([3], []):
        assert_identical((again := Start())(script), expected)
        assert again.epochs == epochs


@pytest.mark.parametrize(
    ("kept", "change"),
    [("pd.DataFrame(dict(loss=[]))", "kept.loc.__setitem__(epoch, 1.0)"), ("[]", "kept.append(object())")],
)
def test_what_cant_be_saved_is_named(kept, change):
    with pytest.warns(Warning, match=r"`LambdaCallback\.on_epoch_end\.kept` changes while it trains"):
        fit(f"kept = {kept}\ncallbacks = [LambdaCallback(on_epoch_end=lambda epoch, logs: {change})]")


@pytest.mark.parametrize("item", [bytes(1 << 20), (0, "x" * 2**20), [0.5] * 2**15], ids=["bytes", "pair", "list"])
def test_a_callbacks_leak_is_compared_in_full_without_a_copy(item):
    leak = [item] * 100
    tracemalloc.start()
    before, peak = values.checksum(leak), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20 and values.checksum([*leak[:-1], item[:-1]]) != before


@pytest.mark.parametrize("initializer", ["ones", "uniform", keras.initializers.Constant(np.arange(1024.0))])
def test_a_large_start_weight_is_compared_in_full_without_a_copy(initializer):
    (table := keras.layers.Embedding(16384, 1024, embeddings_initializer=initializer)).build()
    made, first = start_weights._initializer(table, table.embeddings), table.embeddings.numpy()
    tracemalloc.start()
    origin, peak = start_weights._origin(first, made), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert origin == ("drawn" if initializer == "uniform" else "plain") and peak < first.nbytes / 2
    first[-1, -1] += 1
    assert start_weights._origin(first, made) == "set"


def test_a_fit_without_a_directory_looks_at_nothing(monkeypatch):
    script = load(KEPT["a global, a named tuple and a duration"])
    monkeypatch.setattr(python_state.Reach, "__init__", lambda *_, **__: pytest.fail("it walked"))
    monkeypatch.setattr("safetrain.introspection.uses.Uses.__init__", lambda *_, **__: pytest.fail("it read code"))
    assert SafeTrainer(script.model).fit(X, Y, callbacks=script.callbacks, verbose=0).epoch == [0]

"""`Checkpoint.range`: one line makes a loop of one's own resumable."""

import collections
import contextlib
import random
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import safetrain
from safetrain import Checkpoint, CheckpointError, MemoryLimitError, memory_usage
from safetrain.errors import SafeTrainWarning
from safetrain.loop import rounds
from tests.fixtures import *  # noqa: F403
from tests.resume.programs import Killed
from tests.zoo import assert_identical, data, linear, reseed

X, Y = (each.astype("float32") for each in data(16))
Memory = collections.namedtuple("Memory", "rows loss")


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = [keras.layers.Embedding(9, 2), keras.layers.Flatten(), keras.layers.Dropout(0.5)]
        self.head = keras.layers.Dense(1)

    def call(self, x):
        x = tf.cast(tf.abs(x), "int32")
        for layer in self.hidden:
            x = layer(x, training=True) if isinstance(layer, keras.layers.Dropout) else layer(x)
        return self.head(x)


def step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x)[:, 0] - y) ** 2)
    variables = tape.watched_variables()
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return loss


def loop(directory, stop=4, during=lambda epoch: None, rate=0.1):
    reseed()
    model, optimizer = Network(), keras.optimizers.Adam(rate)
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16).batch(8)
    losses, best, recent, begun = [], {"loss": np.inf}, collections.deque(maxlen=2), []
    rng, note = np.random.default_rng(0), begun.append
    for epoch in Checkpoint(directory, track=[model, optimizer, losses, best, recent]).range(stop):
        note(epoch)
        for x, y in batches.take(2):
            noise = np.random.rand() * rng.random() * random.random() * tf.random.normal(())
            losses.append(step(model, optimizer, x, y + noise))
        during(epoch)
        best["loss"] = min(best["loss"], float(losses[-1]))
        recent.append(Memory(np.random.rand(2), losses[-1]))
    return [model.get_weights(), [each.numpy() for each in losses], best, recent[0].rows, random.random()], begun


def in_round(number, action):
    return lambda epoch: epoch == number and action()


def kill():
    raise Killed


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return loop(tmp_path_factory.mktemp("calm"))[0]


def test_a_loop_with_an_unbuilt_model_lists_and_a_shuffle_ends_as_an_undisturbed_one(expected):
    with pytest.raises(Killed):
        loop("run", during=in_round(2, kill))
    for begun in ([2, 3], []):
        assert_identical(loop("run"), (expected, begun))
    assert loop("run", 5)[1] == [4] and len(list(Path("run").glob("*.npz"))) == 2


@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_is_answered_after_the_round_is_saved(number, error, expected):
    usual = signal.getsignal(number)
    with pytest.raises(error):
        loop("run", during=in_round(1, lambda: signal.raise_signal(number)))
    assert signal.getsignal(number) == usual
    assert_identical(loop("run"), (expected, [2, 3]))


def test_a_signal_in_a_round_that_breaks_is_not_lost():
    with pytest.raises(KeyboardInterrupt):
        for _ in Checkpoint("run", track=tf.Variable(0)).range(2):
            signal.raise_signal(signal.SIGINT)
            break
        time.sleep(5)


@pytest.mark.filterwarnings("ignore:This loop can be resumed.*kept`")
def test_the_patchs_directory_and_memory_limit_serve_it(expected):
    kept = []
    with safetrain.patch(checkpoint_dir="run", memory_limit=memory_usage() + (200 << 20)):
        with pytest.raises(MemoryLimitError, match=r"stopped after round 2\..*saved in \S+loop-00000002"):
            loop(None, during=in_round(1, lambda: kept.append(np.ones(250 << 20, "uint8"))))
        kept.clear()
    with safetrain.patch(checkpoint_dir="run"):
        assert_identical(loop(None), (expected, [2, 3]))


def test_with_no_directory_one_line_says_so(capsys):
    checkpoint = Checkpoint(track=linear())
    assert (list(checkpoint.range(2)), checkpoint.restore(), checkpoint.save(1)) == ([0, 1], 0, None)
    assert capsys.readouterr().err.count("isn't saved") == 1
    with pytest.raises(TypeError, match=r"Checkpoint\(track="):
        Checkpoint([linear()])


def test_a_changed_rate_is_refused_or_taken_anyway():
    with safetrain.patch(checkpoint_dir="run"):
        loop(None, 2)
    with pytest.raises(CheckpointError, match=r"(?s)learning rate is 0\.1.*load_weights"):
        loop("run", rate=0.2)
    with safetrain.patch(checkpoint_dir="run", resume="anyway"):
        assert loop(None, rate=0.2)[1] == [2, 3]


def test_a_loop_of_fits_keeps_two_checkpoints_and_each_loop_and_fit_of_a_script_has_its_own():
    def script(directory, kill_in=None):
        reseed()
        results = []
        with contextlib.suppress(Killed), safetrain.patch(checkpoint_dir=directory):
            for fold in range(2):
                model = linear(metrics=["mae"])
                for epoch in Checkpoint(track=[model, results]).range(9):
                    results.append(model.fit(X[fold::2], Y[fold::2], batch_size=4, verbose=0).history)
                    if (fold, epoch) == kill_in:
                        raise Killed
                    if epoch == 3:
                        break
            model.fit(X, Y, verbose=0)
            return results, model.get_weights()

    script("run", kill_in=(1, 2))
    results, weights = script("run")
    assert_identical((results, weights), script("calm"))
    assert sorted(path.name.split("-")[1] for path in Path("run").glob("*.npz")) == [
        "fit3",
        *["loop"] * 2,
        *["loop2"] * 2,
    ]
    safetrain.load_weights(model := linear(), "run")
    assert_identical(model.get_weights(), weights)


@pytest.mark.parametrize(("left_out", "named"), [(0, "/kernel"), (1, r"/iteration`|learning_rate"), (2, "`seen")])
def test_a_variable_that_changes_and_isnt_tracked_is_an_error_at_the_first_save(left_out, named):
    parts = [keras.Sequential([keras.layers.Dense(1)]), keras.optimizers.SGD(), tf.Variable(0, name="seen")]
    _frozen = linear()
    with pytest.raises(CheckpointError, match=f"loop changes .*({named}).*`track`"):
        for _ in Checkpoint("run", track=[each for at, each in enumerate(parts) if at != left_out]).range(2):
            step(*parts[:2], X, Y)
            parts[2].assign_add(1)
    assert not list(Path("run").glob("*.npz"))


def test_a_variable_that_changes_only_later_or_that_a_module_makes_late_is_named_too():
    target, module = tf.Variable(0.0), tf.Module()
    with pytest.raises(CheckpointError, match="`target"):
        for epoch in Checkpoint("run", track=[[]]).range(9):
            target.assign(epoch // 6)
    assert epoch == 6
    with pytest.raises(CheckpointError, match="Call the module on a batch before the loop"):
        for _ in Checkpoint("other", track=module).range(2):
            module.late = tf.Variable(1.0)


class Agent:
    def __init__(self):
        self.epsilon, self.last = 1.0, None

    def act(self):
        self.last = self.epsilon = self.epsilon / 2


def test_python_values_that_carry_over_untracked_are_named_and_those_of_one_round_are_not():
    agent, order, best, kept, loss, started = Agent(), np.arange(99), np.inf, [], 0.0, time.time()

    def report():
        print(loss)

    with pytest.warns(SafeTrainWarning, match=r"it changes `agent\.epsilon`, `order`, `best`, which `track`"):
        for epoch in Checkpoint("run", track=[kept]).range(2):
            kept.append(loss := time.time() - started)
            started = time.time()
            report()
            agent.act()
            np.random.shuffle(order)
            best = min(best, epoch)


def test_containers_are_refilled_where_the_program_holds_them_also_with_no_model_beside_them():
    def script(stop):
        counts, rounds, losses = np.zeros(2), [], []
        history = {"loss": losses}
        for epoch in Checkpoint("run", track=[counts, rounds, history]).range(stop):
            counts[epoch % 2] += 1
            rounds.append(epoch)
            history["loss"].append(epoch / 2)
        return counts.tolist(), rounds, losses

    script(2)
    assert script(3) == ([2, 1], [0, 1, 2], [0, 0.5, 1])


def test_draws_that_no_checkpoint_can_hold_are_warned_of():
    weight = tf.Variable(0.0)
    jitter = tf.function(lambda: weight.assign_add(tf.random.normal(())))
    with pytest.warns(SafeTrainWarning, match="loop can be resumed, but not exactly.*RandomStandardNormal"):
        for _ in Checkpoint("run", track=weight).range(2):
            jitter()


def test_a_loop_over_single_steps_isnt_saved_after_each(monkeypatch):
    monkeypatch.setattr(rounds, "_ALWAYS_SAVED", 3)
    count = tf.Variable(0)
    for _ in Checkpoint("run", track=count).range(500):
        count.assign_add(1)
    assert max(int(path.stem[-8:]) for path in Path("run").glob("*.npz")) < 100
    assert Checkpoint("run", track=(again := tf.Variable(0))).restore() == int(again) == 500

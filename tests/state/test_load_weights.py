"""`load_weights` gives a model its own weights, or an error and no change."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from safetrain import Checkpoint, CheckpointError, SafeTrainer, load_weights
from safetrain.errors import SafeTrainWarning
from safetrain.state import archive
from tests.zoo import FEATURES, assert_identical, classifier, data, linear

FORMAT_1 = Path(__file__).parent / "formats" / "checkpoints-1"
X, Y = data(16)


def values(owner):
    return [variable.numpy() for variable in owner.variables]


def stack(*listed, **named):
    return keras.Sequential([keras.Input((FEATURES,)), *listed], **named)


def refused(model, path, match):
    before = values(model)
    with pytest.raises(CheckpointError, match=match):
        load_weights(model, path)
    assert_identical(values(model), before)


def in_format_1(path):
    saved = archive.Archive(path)
    groups = {group: [] for group in saved.variables}
    wanted = [((groups[group], each), each) for group, listed in saved.variables.items() for each in listed]
    saved.read(wanted, lambda to, value: to[0].append(archive.Variable(to[1]["name"], to[1]["is"], value)))
    with pytest.MonkeyPatch.context() as patch, open(path, "wb") as file:
        patch.setattr(archive, "FORMAT", 1)
        archive.write(file, {key: value for key, value in saved.state.items() if key != "models"}, groups, None)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_loaded_model_trains_on_as_the_saved_one_does(policy):
    def make():
        optimizer = keras.optimizers.Adam(0.01)
        optimizer = optimizer if policy == "float32" else keras.optimizers.LossScaleOptimizer(optimizer, 8.0)
        middle = layers.Dense(4, dtype=policy), layers.BatchNormalization(), layers.Dropout(0.5)
        return classifier(*middle, optimizer=optimizer)

    trained, model = make(), make()
    SafeTrainer(trained, checkpoint_dir="run").fit(X, Y, epochs=2, verbose=0)
    assert load_weights(model, "run").name == "safetrain-fit1-00000002.npz"
    assert_identical(values(model.optimizer), values(trained.optimizer))
    for each in (trained, model):
        each.train_on_batch(X, Y)
    assert_identical(values(model), values(trained))


def test_an_optimizer_keeps_its_rate_and_gets_only_the_state_of_its_like(capsys):
    trained = classifier()
    trained.train_on_batch(X, Y)
    Checkpoint("run", trained).save(1)
    load_weights(slower := classifier(optimizer=keras.optimizers.Adam(0.25)), "run")
    assert (int(slower.optimizer.iterations), float(slower.optimizer.learning_rate)) == (1, 0.25)
    assert not capsys.readouterr().err

    frozen, scheduled = classifier(), keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 1))
    frozen.layers[0].trainable = False
    for model in (frozen, classifier(optimizer="adamax"), classifier(optimizer=scheduled)):
        load_weights(model, "run")
        assert_identical(values(model), values(trained))
        assert int(model.optimizer.iterations) == 0 and "not the optimizer's state" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["averages", "best"])
def test_a_finished_fit_gives_the_weights_that_it_ended_with(ending):
    def make():
        return classifier(layers.Dropout(0.1), optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))

    stopper = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=ending == "best")
    SafeTrainer(trained := make(), checkpoint_dir="run").fit(X, Y, epochs=3, verbose=0, callbacks=[stopper])
    load_weights(model := make(), "run")
    assert_identical(model.get_weights(), trained.get_weights())

    load_weights(model, "run/safetrain-fit1-00000002.npz")  # not finished, so its weights are still the steps' own
    assert not np.array_equal(model.weights[0], model.optimizer.variables[2])


def test_the_newest_is_the_last_phases_and_damage_falls_back_through_the_phases():
    trainer = SafeTrainer(trained := linear(), checkpoint_dir="run")
    trainer.fit(X, Y, epochs=3, verbose=0)
    first = values(trained)
    trainer.fit(X, Y, verbose=0)
    for path in Path("run").glob("*fit1*"):
        path.rename(str(path).replace("fit1", "fit9"))
    last = Path("run/safetrain-fit2-00000001.npz").rename("run/safetrain-fit10-00000001.npz")
    load_weights(model := linear(), "run")
    assert_identical(values(model), values(trained))

    last.write_bytes(last.read_bytes()[:-30])
    refused(model, last, "is damaged")
    with pytest.warns(SafeTrainWarning, match="Falling back to safetrain-fit9-00000003"):
        load_weights(model, "run")
    assert_identical(values(model), first)

    last.unlink()
    with pytest.warns(SafeTrainWarning, match="load_weights"):
        assert Checkpoint("run", model).restore() == 0
    Checkpoint("run", model).save(1)
    refused(model, "run", "Both a fit and a loop")


def test_one_of_a_step_functions_models_is_found_by_its_form_or_its_name_and_never_guessed():
    def critic(**named):
        return stack(layers.Dense(1), **named)

    online, target, third, actor = critic(), critic(), critic(name="judge"), stack(layers.Dense(2))
    optimizer = keras.optimizers.Adam()

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(target(batch) + third(batch) + online(batch) * actor(batch))
        optimizer.apply(tape.gradient(loss, actor.trainable_weights), actor.trainable_weights)

    SafeTrainer(train_step=train_step, checkpoint_dir="run").fit(X, verbose=0)
    (model := stack(layers.Dense(2))).compile("adam", "mse")
    load_weights(model, "run")
    assert_identical([values(model), values(model.optimizer)], [values(actor), values(optimizer)])

    refused(critic(name=online.name), "run", "3 models of this form.*`online`")  # a generated name shows nothing
    load_weights(named := critic(name="judge"), "run")
    load_weights({"online": (first := critic()), "target": (second := critic())}, "run")
    assert_identical(
        [values(each) for each in (named, first, second)], [values(each) for each in (third, online, target)]
    )
    with pytest.raises(CheckpointError, match="no model named 'tagret'"):
        load_weights({"online": second, "tagret": first}, "run")
    assert_identical(values(second), values(target))


class Pair(layers.Layer):
    """Two weights and two layers of one shape, whose order in `weights` depends on `flipped`."""

    def __init__(self, flipped):
        super().__init__()
        self.scale = self.add_weight((FEATURES,), "normal", trainable=not flipped)
        self.shift = self.add_weight((FEATURES,), "normal")
        for name in ("key", "query") if flipped else ("query", "key"):
            setattr(self, name, layers.Dense(FEATURES))
        self.plain = tf.Variable(tf.random.normal([]))

    def call(self, x):
        return self.query(x * self.scale + self.shift) - self.plain * self.key(x)


class Net(tf.Module):
    def __init__(self, _):
        self.blocks = {"first": [tf.Module()], "head": stack(layers.Dense(2))}
        self.blocks["first"][0].w = tf.Variable(tf.random.normal([FEATURES, FEATURES]))
        self.noise = tf.random.Generator.from_non_deterministic_state()

    def __call__(self, x):
        return self.blocks["head"](x @ self.blocks["first"][0].w) + self.noise.normal([])


def two_heads(flipped):
    x = keras.Input((FEATURES,))
    heads = {name: layers.Dense(1, name=name)(x) for name in "ab"}
    return keras.Model(x, layers.Add()([heads["b"], heads["a"] * 2] if flipped else [heads["a"] * 2, heads["b"]]))


def normalized(is_new):
    layer = layers.Normalization()
    if not is_new:
        layer.adapt(X + 3)
    return stack(layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda flipped: stack(Pair(flipped)),
        Net,
        two_heads,
        normalized,
        lambda frozen: stack(layers.Dense(3), layers.BatchNormalization(trainable=not frozen)),
        lambda plain: stack(*([] if plain else [layers.Dropout(0.5)]), layers.Dense(3, name="new" if plain else "old")),
    ],
    ids=["order", "module", "names", "normalization", "frozen", "no dropout"],
)
def test_weights_go_to_their_places_whatever_their_order(make):
    saved, model, x = make(False), make(True), tf.constant(X, tf.float32)
    Checkpoint("run", saved).save(1)
    load_weights(model, "run")
    assert_identical(model(x).numpy(), saved(x).numpy())


def test_a_stateful_rnn_loads_at_another_batch_size_and_an_inner_model_by_itself():
    def make(rows):
        return keras.Sequential([keras.Input(batch_shape=(rows, 2, 3)), layers.GRU(2, stateful=True)])

    Checkpoint("run", keras.Sequential([keras.Input(batch_shape=(4, 2, 3)), inner := make(4), layers.Dense(1)])).save(1)
    load_weights(model := make(1), "run")
    assert_identical(model.get_weights(), inner.get_weights())


def test_a_variable_that_the_run_did_not_save_is_named():
    def make():
        (model := linear()).helper = tf.Module()
        model.helper.unused = tf.Variable(1.0)
        return model

    SafeTrainer(make(), checkpoint_dir="run").fit(X, Y, verbose=0)
    with pytest.warns(SafeTrainWarning, match="didn't save the model's `helper/unused`"):
        load_weights(make(), "run")


@pytest.mark.parametrize("version", [1, 2])
def test_another_architecture_is_refused(version):
    path = Checkpoint("run", stack(layers.Dense(FEATURES), layers.Dense(FEATURES))).save(1)
    if version == 1:
        in_format_1(path)
    refused(stack(layers.Dense(FEATURES)), "run", "which the model lacks")
    refused(stack(*(layers.Dense(FEATURES) for _ in range(3))), "run", "no value for the model's")
    refused(
        stack(layers.Dense(FEATURES), layers.Dense(2)), "run", r"is float32\[5.*, and the model's is float32\[.*2\]"
    )
    refused(stack(layers.Dense(FEATURES), layers.Dense(FEATURES, dtype="float64")), "run", "model's is float64")
    refused(keras.Sequential([layers.Dense(FEATURES), layers.Dense(FEATURES)]), "run", "isn't built")


def test_another_vocabulary_is_refused():
    def make(corpus):
        (words := layers.TextVectorization(output_sequence_length=1)).adapt([corpus])
        return keras.Sequential([keras.Input((), dtype="string"), words, layers.Embedding(4, 1)])

    Checkpoint("run", saved := make("good good bad")).save(1)
    refused(model := make("bad bad good"), "run", r"another vocabulary \(4 words")
    model.layers[0].adapt(["good good bad"])
    load_weights(model, "run")
    assert_identical(values(model), values(saved))


def test_a_path_without_checkpoints_or_something_that_is_no_model_is_refused():
    Checkpoint("runs/first", model := linear()).save(1)
    Path("empty").mkdir()
    model.save_weights("keras.weights.h5")
    refused(model, "missing", "missing can't be read: No such file")
    refused(model, "empty", "holds no checkpoints")
    refused(model, "runs", "such as .*first")
    refused(model, "keras.weights.h5", "not a zip file")
    assert not Path("missing").exists()
    with pytest.raises(TypeError, match=r"load_weights\(model, path\)"):
        load_weights("runs/first", model)


def test_a_live_run_that_replaces_the_chosen_file_is_followed(monkeypatch):
    (checkpoint := Checkpoint("run", linear())).save(1)

    def read_late(*args):
        monkeypatch.setattr(archive.Archive, "read", read)
        checkpoint.save(2), checkpoint.save(3)
        read(*args)

    read = archive.Archive.read
    monkeypatch.setattr(archive.Archive, "read", read_late)
    assert load_weights(linear(), "run").name == "safetrain-loop-00000003.npz"


def test_the_stored_sample_of_format_1_loads():
    shutil.copytree(FORMAT_1, "run")
    load_weights(model := classifier(layers.Dropout(0.3)), "run")
    with np.load("run/safetrain-fit1-00000002.npz") as stored:
        assert_identical(values(model) + values(model.optimizer), [stored[f"arrays/{n}"] for n in range(15)])


def test_one_of_several_models_in_format_1_is_loaded_only_where_names_show_it():
    twins, actor = [stack(layers.Dense(1)) for _ in range(2)], stack(layers.Dense(2))
    in_format_1(Checkpoint("run", [*twins, actor, two_heads(False), tf.Variable(0)]).save(1))
    load_weights(model := stack(layers.Dense(2)), "run")
    assert_identical(values(model), values(actor))
    refused(model := stack(layers.Dense(1)), "run", "2 models of this form")
    load_weights({twins[1].name: model}, "run")
    assert_identical(values(model), values(twins[1]))
    refused(two_heads(False), "run", "format 1 doesn't say where each begins")

import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from safetrain import SafeTrainer
from safetrain.data.inputs import Batching, seed_of_fit
from safetrain.errors import SafeTrainWarning
from tests.zoo import Recorder

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

IN_THE_MODULE = np.random.default_rng(3)


class Noisy(keras.utils.PyDataset):
    """Each batch has a row from each of seven generators."""

    def __init__(self, workers=2):
        super().__init__(workers=workers, use_multiprocessing=True)
        IN_THE_MODULE.bit_generator.state = np.random.default_rng(3).bit_generator.state
        self.new, self.old, self.plain = np.random.default_rng(0), np.random.RandomState(1), random.Random(2)
        self.steps = [SimpleNamespace(generator=np.random.default_rng(4))]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        sources = np.random, random, self.new, self.old, self.plain, IN_THE_MODULE, self.steps[0].generator
        return np.array([[int(source.random() * 2**24)] for source in sources], "float32")


def draws(trainer, dataset, **options):
    trainer.fit(dataset, verbose=0, **{"epochs": 2, "shuffle": False, **options})
    return trainer.model.take()


@pytest.mark.parametrize("shuffle", [False, True])
def test_draws_differ_by_batch_epoch_and_fit_and_repeat_under_a_seed_with_any_workers(shuffle):
    trainer = SafeTrainer(Recorder())

    def two_fits(workers):
        keras.utils.set_random_seed(3)
        dataset = Noisy(workers)
        return draws(trainer, dataset, shuffle=shuffle) + draws(trainer, dataset, shuffle=shuffle, epochs=1)

    seen = two_fits(2)
    assert len(set(seen)) == len(seen) == 63
    assert two_fits(1) == seen


def test_an_unshuffled_fit_takes_its_seed_from_the_global_generators_without_moving_them():
    def seed():
        return seed_of_fit(Noisy(), Batching(shuffle=False), None)

    seeded, following = seed(), (random.random(), np.random.random())
    assert seed() != seeded
    keras.utils.set_random_seed(0)
    assert (random.random(), np.random.random()) == following


def test_a_resumed_fit_gets_the_draws_of_an_unbroken_one():
    whole = draws(SafeTrainer(Recorder(), checkpoint_dir="whole"), Noisy())
    keras.utils.set_random_seed(0)
    draws(SafeTrainer(Recorder(), checkpoint_dir="broken"), Noisy(), epochs=1)
    random.seed(1)
    np.random.seed(1)
    (used := Noisy())[0]  # its generators have moved on
    assert draws(SafeTrainer(Recorder(), checkpoint_dir="broken"), used)[-21:] == whole[-21:]


def test_each_predict_draws_anew():
    trainer, dataset = SafeTrainer(keras.Sequential([keras.layers.Identity()])), Noisy()
    assert len(np.unique([trainer.predict(dataset, verbose=0) for _ in range(2)])) == 42


def test_a_generator_in_a_closure_is_seeded_for_each_batch_and_its_race_is_warned_of(forked_workers):
    def made(**options):
        rng = np.random.default_rng(0)

        class Closing(keras.utils.PyDataset):
            augment = None

            def __len__(self):
                return 6

            def __getitem__(self, index):
                return self.augment().astype("float32")

        (dataset := Closing(workers=2, **options)).augment = lambda: rng.integers(10**6, size=(1, 1))
        return dataset

    seen = draws(SafeTrainer(Recorder()), made(use_multiprocessing=True))
    assert len(set(seen)) == len(seen) > 6
    with pytest.warns(SafeTrainWarning, match="several threads"):
        draws(SafeTrainer(Recorder(), checkpoint_dir="run"), made())

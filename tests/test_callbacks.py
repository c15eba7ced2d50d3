import keras
import numpy as np
import pytest

from safetrain import MemoryLimitError
from safetrain.callbacks import MemoryGuardCallback
from tests.memory.processes import MIB
from tests.memory.test_guard import limit_with_room_for

X = np.ones((40, 2), "float32")


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=1, validation_data=(X, X), verbose=0)
    model.predict(X, batch_size=1, verbose=0)
    return model


@pytest.mark.parametrize(("method", "kind"), [("fit", "train"), ("evaluate", "test"), ("predict", "predict")])
def test_the_callback_stops_keras_between_batches(model, method, kind):
    kept = []
    leak = keras.callbacks.Callback()
    setattr(leak, f"on_{kind}_batch_begin", lambda batch, logs: kept.append(np.ones(16 * MIB, "uint8")))
    data = (X,) if method == "predict" else (X, X)
    guard = MemoryGuardCallback(limit_with_room_for(100))
    with pytest.raises(MemoryLimitError, match="over its limit"):
        getattr(model, method)(*data, batch_size=1, verbose=0, callbacks=[leak, guard])
    assert 4 < len(kept) < 20


def test_the_callback_lets_a_flat_fit_finish(model):
    guard = MemoryGuardCallback(limit_with_room_for(100))
    assert model.fit(X, X, batch_size=1, epochs=2, verbose=0, callbacks=[guard]).epoch == [0, 1]

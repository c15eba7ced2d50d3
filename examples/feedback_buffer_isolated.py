"""The autoencoder of feedback_buffer.py, trained in a process of its own and handed back.

    python examples/feedback_buffer_isolated.py

Whatever XLA or a driver keeps for this model ends with that process. The caller gets the trained model, as an
instance of its own class, and the History.
"""

import numpy as np
from feedback_buffer import ResetFeedback, StopOnBadLoss, build, waves

import safetrain
from safetrain.memory import format_size


@safetrain.isolated(memory_limit="2GiB", timeout=600)
def train(sequences, epochs):
    model = build()
    callbacks = [ResetFeedback(), StopOnBadLoss()]
    history = safetrain.SafeTrainer(model).fit(sequences, batch_size=1, epochs=epochs, callbacks=callbacks, verbose=2)
    return model, history


if __name__ == "__main__":
    sequences = waves(100)
    model, history = train(sequences, epochs=5)
    error = np.mean((model(sequences[:1]) - sequences[:1]) ** 2)
    print(f"Got back a {type(model).__name__}: last loss {history.history['loss'][-1]:.4f}, error here {error:.4f}.")
    print(f"This process holds {format_size(safetrain.memory_usage())}.")

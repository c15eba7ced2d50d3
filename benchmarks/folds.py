"""Five folds through one trainer's `snapshot` and `restore`, beside five fresh models.

python benchmarks/folds.py
"""

import time

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold

import safetrain


def new_trainer():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, safetrain.SafeTrainer(model, seed=0)


def compare(x, y):
    folds = [(x[rows] / 16, y[rows]) for rows, _ in KFold(5).split(x)]
    new_trainer()[1].fit(*folds[0], verbose=0)  # so that neither side pays for TensorFlow's start

    start, restored, traces = time.perf_counter(), [], []
    model, trainer = new_trainer()
    untrained = trainer.snapshot()
    for fold in folds:
        trainer.restore(untrained)
        trainer.fit(*fold, epochs=5, verbose=0)
        restored.append(model.get_weights())
        traces.append(trainer.trace_count)
    middle, fresh = time.perf_counter(), []
    for fold in folds:
        model, trainer = new_trainer()
        trainer.fit(*fold, epochs=5, verbose=0)
        fresh.append(model.get_weights())
    speed_up = (time.perf_counter() - middle) / (middle - start)

    difference = max(np.abs(a - b).max() for pair in zip(restored, fresh) for a, b in zip(*pair))
    sizes = " and ".join(f"{size:,}" for size in sorted({len(labels) for _, labels in folds}))
    print(f"| {tf.__version__} | {sizes} | {', '.join(map(str, traces))} | {difference:g} | {speed_up:.1f}× |")


def main():
    print("| TensorFlow | rows a fold | traces after each fold | largest difference in a weight | speed-up |")
    print("|---" * 5 + "|")
    x, y = load_digits(return_X_y=True)
    compare(x[:1795], y[:1795])
    compare(x, y)  # 1,797 rows don't divide evenly


if __name__ == "__main__":
    main()

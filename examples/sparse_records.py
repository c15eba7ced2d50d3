"""SequenceExamples with lists of ids, as sparse multi-hot batches of width 100,050 for a Dense layer."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import safetrain

WIDTHS = {"list_a": 100_000, "list_b": 50}
SCALARS = {name: tf.io.FixedLenSequenceFeature([], tf.int64) for name in ("scalar_a", "scalar_b")}


def write_records(path, count):
    """The ids come unsorted and may repeat. `scalar_a` says whether `list_b` has an id below 5."""
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(count):
            lists = {name: rng.integers(width, size=6) for name, width in WIDTHS.items()}
            lists |= {"scalar_a": [int(lists["list_b"].min() < 5)], "scalar_b": [1]}
            record = tf.train.SequenceExample()
            for name, values in lists.items():
                for value in values:
                    record.feature_lists.feature_list[name].feature.add().int64_list.value.append(value)
            writer.write(record.SerializeToString())


def batches(path, batch_size):
    records = tf.data.TFRecordDataset(str(path))
    parsed = safetrain.safe_sparse_map(records, WIDTHS, batch_size=batch_size, dense=SCALARS, sequence=True)
    return parsed.map(lambda multi_hot, scalars: (multi_hot, scalars["scalar_a"]))


def main(records=4096, epochs=3):
    inputs = keras.Input((sum(WIDTHS.values()),), sparse=True)
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(inputs))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    with tempfile.TemporaryDirectory() as folder:
        write_records(path := Path(folder, "records.tfrecord"), records)
        history = safetrain.SafeTrainer(model).fit(batches(path, 64), epochs=epochs, shuffle=False)
    return history.history["accuracy"][-1]


if __name__ == "__main__":
    main()

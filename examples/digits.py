"""Train on scikit-learn's 1,797 handwritten digits: no download, and a few seconds."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import safetrain


def main(epochs=20):
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, test_size=0.2, random_state=0)

    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    with safetrain.SafeTrainer(model) as trainer:
        trainer.fit(x_train, y_train, epochs=epochs, validation_split=0.1)  # was: model.fit(...)
        _, accuracy = trainer.evaluate(x_test, y_test, verbose=0)
        print(f"\nTest accuracy: {accuracy:.1%}\nPlan: {trainer.plan}")
        print(f"Memory: {safetrain.memory_usage() / 2**20:.0f} MiB")
    return accuracy


if __name__ == "__main__":
    main()

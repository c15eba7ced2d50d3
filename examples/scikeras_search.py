"""A scikit-learn search over a Keras model, through SciKeras. `patch` is the only line that safetrain adds."""

import keras
from scikeras.wrappers import KerasClassifier
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

import safetrain


def build(width):
    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")])


def search(**options):
    x, y = load_digits(return_X_y=True)
    loss = "sparse_categorical_crossentropy"
    classifier = KerasClassifier(build, loss=loss, optimizer="adam", epochs=10, verbose=0, random_state=0, **options)
    return GridSearchCV(classifier, {"model__width": [16, 64]}, cv=2).fit(x / 16, y)


if __name__ == "__main__":
    safetrain.patch()
    found = search()
    print(found.best_params_, found.best_score_)

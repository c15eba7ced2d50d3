"""The packages that Keras comes in, for code that tells its modules from the user's without importing any."""

KERAS_2 = "tf_keras"
KERAS = ("keras", KERAS_2)


def is_keras(module: object) -> bool:
    return str(module).partition(".")[0] in KERAS


def mismatch(tensorflow: str, tf_keras: str | None) -> str | None:
    """Say so, if these are the versions of a TensorFlow and of a tf_keras that was made for another."""
    release = ".".join(tensorflow.split(".")[:2])
    if tf_keras is None or tf_keras.startswith(f"{release}."):
        return None
    return f'tf_keras {tf_keras} doesn\'t match TensorFlow {tensorflow}. Run: pip install "tf_keras=={release}.*"'

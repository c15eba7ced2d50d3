"""Every use of a private TensorFlow or Keras name. Each has a test, so an upgrade breaks one named test."""

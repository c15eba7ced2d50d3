"""What happens around and between runs: clean-up, fresh processes and restarts. None of it loads TensorFlow."""

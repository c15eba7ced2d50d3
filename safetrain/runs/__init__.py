"""What happens around and between runs: clean-up, fresh processes and restarts. Importing it loads no TensorFlow."""

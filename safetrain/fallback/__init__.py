"""Under a patch, gives a call that our loop can't serve to Keras's, with the memory limit and the checkpoints."""

"""Short checksums of values, files and traced graphs, by which a checkpoint tells its own run from another."""

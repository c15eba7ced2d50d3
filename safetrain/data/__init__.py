"""Arrays, data sets and generators, turned into chunks of batches with a known layout."""

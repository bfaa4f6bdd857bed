"""From CT files to batches. `datasets` reads and splits a data set, and `pipeline` batches it."""

"""Where a record is: file patterns, storage, compression, the index, reading and writing."""

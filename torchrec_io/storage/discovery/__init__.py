"""Finding the shards that a path, folder or pattern names."""

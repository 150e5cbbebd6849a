"""Reading bytes by offset: local and remote files, file discovery, the cache, compression."""

"""Bytes by offset: local and remote files, their names, the cache, compression."""

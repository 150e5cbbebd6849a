"""A `Store` subclass for each remote protocol that needs one. Others use fsspec as it is."""

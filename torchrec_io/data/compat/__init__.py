"""All code that relies on another library's internals."""

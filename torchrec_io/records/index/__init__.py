"""The index of record offsets: its format, and finding, building and using one."""

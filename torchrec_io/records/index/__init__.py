"""Where each record lies: the index's format, and finding, building and using one."""

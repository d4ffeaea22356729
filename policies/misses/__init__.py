"""Why the cache missed: the accounting, with no I/O."""

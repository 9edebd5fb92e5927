"""Says whether weights are right: the checks before writing, `verify` and `inspect`."""

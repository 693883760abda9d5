"""One module a command, each an importable function."""

"""The checks and figures that need a GPU, as one command."""

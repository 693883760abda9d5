"""File formats in, plain records out."""

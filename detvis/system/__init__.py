"""Files, caches, text and the machine."""

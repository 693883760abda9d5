"""Runs in each Python process that a test starts. It saves 2 s in one that imports PyTorch."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # The final collections then have nothing to scan.

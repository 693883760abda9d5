"""Detectors: networks, losses, postprocessing and scoring."""

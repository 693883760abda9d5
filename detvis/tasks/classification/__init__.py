"""The classifier: its network, crops and metrics."""

"""CycleGAN: networks, losses and the replay pool."""

"""What all networks share: precision, fast layers, weights and the model folder."""

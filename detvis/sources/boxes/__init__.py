"""The formats that boxes come in. Each is read into `Labels`."""

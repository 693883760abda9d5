"""What takes a master's place on one machine: the run folder, slots and the search."""

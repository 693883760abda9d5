"""Everything that runs a trial under Determined, on a cluster or off it."""

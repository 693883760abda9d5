"""Reading and checking a config, and the plan that follows from it."""

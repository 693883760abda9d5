"""The order of samples, batches, schedules, optimizers, and what `auto` chooses."""

"""Each kind of work has one `Task`, which is all that the commands know of it."""

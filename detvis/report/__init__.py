"""One HTML page that needs no network and runs no script. All text in it is escaped."""

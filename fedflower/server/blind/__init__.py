"""The server's side of a run that is hidden from it."""

"""How long a round would take on a fleet with given links."""

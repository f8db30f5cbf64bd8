"""A device's own program: what its site allows, what it refuses, and its record of what left."""

"""The run folder: writing it, reading it, and its checkpoints."""

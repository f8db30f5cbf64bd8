"""All that a config stands for, loaded and checked, and what it will need."""

"""The one local trainer, and what it is made of."""

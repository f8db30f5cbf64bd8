"""Architectures, their weights, and the fast path."""

"""Presets and sweeps, as TOML files."""

"""What the ServerApp does with a config."""

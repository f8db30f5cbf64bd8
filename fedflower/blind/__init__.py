"""What hides a client's update from the server: keys, masked sums and sealed models."""

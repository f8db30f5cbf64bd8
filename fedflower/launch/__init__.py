"""Start Flower, hand it runs, and follow them."""

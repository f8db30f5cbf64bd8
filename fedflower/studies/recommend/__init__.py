"""`fedflower recommend`: search on validation images, confirm on test images, and answer in sentences."""

"""What every other part may use: errors, seeds, text, this machine and users' own code."""

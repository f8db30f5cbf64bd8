"""Moved to base/patches.py."""

from fedflower.base.patches import mend_the_simulation

mend_flowers_pool = mend_the_simulation

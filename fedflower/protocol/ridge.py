"""The questions by which the server fits a head in closed form."""

COUNTS, SUMS, CALIBRATION = "ridge:counts", "ridge:sums", "ridge:calibration"
QUESTIONS = (COUNTS, SUMS, CALIBRATION)
GIVEN = "given"
"""The arrays that go with a question."""
WITHHELD = "withheld_images"
FEWEST_TO_HIDE_ONE = 3
"""A device leaves out a class with fewer images, since its sums would show their features."""

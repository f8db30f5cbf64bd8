import pytest

from fedflower.base.headers import find_header, numbers_columns
from fedflower.base.tables import Row, split_rows

ROWS = list(split_rows("Our sites\nsite,speed\na,1\nSite,Speed\nb,2\nspeed,site\n", ","))


def names_speed(row):
    return "speed" in row.cells


def test_copies_of_the_header_are_dropped_and_another_header_is_kept():
    above, header, body = find_header(ROWS, names_speed)
    assert ([row.line for row in above], header.line, [row.line for row in body]) == ([1], 2, [3, 5, 6])


def test_a_header_is_sought_only_among_the_first_rows():
    assert find_header(ROWS, names_speed, within=1) is None


@pytest.mark.parametrize(("line", "expected"), [("0,1", True), (",0,1,2", True), ("1,2", False), (",0", False)])
def test_the_header_that_pandas_writes(line, expected):
    assert numbers_columns(Row(1, line.split(","))) is expected

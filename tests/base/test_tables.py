import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedflower.base.errors import InputError
from fedflower.base.tables import Row, choose_delimiter, read_table, split_rows, table_text


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv", **options)

    return read_content


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("a b,c\r\nd , e\r\n", [["a b", "c"], ["d", "e"]]),
        ("a;0,5\rb;1,5\r", [["a", "0,5"], ["b", "1,5"]]),
        ("0,5   0,5\n 1,5 2,5 \n", [["0,5", "0,5"], ["1,5", "2,5"]]),
        ('sep=,\na;b,"c,d"\n\x1a', [["a;b", "c,d"]]),
        ('\ufeffa|b\n\ufeff"c"|d\n', [["a", "b"], ["c", "d"]]),
        ("My own table\na\tb\n\t\nc\td\n".encode("utf-16"), [["My own table"], ["a", "b"], ["c", "d"]]),
    ],
)
def test_cells(read, content, cells):
    assert [row.cells for row in read(content).rows] == cells


def test_rows_know_their_first_line_and_their_comment_mark(read):
    assert read('# one,"two\r\r\n\r\r\na,"b\nc"\n"#d",e\n#f,g\n').rows == [
        Row(1, ["# one", "two"], True),
        Row(3, ["a", "b\nc"]),
        Row(5, ["#d", "e"]),
        Row(6, ["#f", "g"], True),
    ]


def test_rows_that_the_caller_recognises_settle_the_delimiter(read):
    content = "1.png,cat;dog\n2.png,cow;hen\n"
    assert read(content).delimiter == ";"
    assert read(content, recognises=lambda row: row.cells[0].endswith(".png")).delimiter == ","


def test_an_encoding_other_than_unicode_is_named(read):
    table = read("1.png,кошка\n2.png,собака\n".encode("cp1251"))
    assert (table.rows[1].cells[1], table.encoding, table.is_unicode) == ("собака", "Windows-1251", False)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PK\x03\x04\0\0", "not a text file"), ('a,b\nc,"' + "d,e\n" * 40_000, "line 2.*quotes")],
    ids=["binary", "open quote"],
)
def test_other_files_are_refused(read, content, message):
    with pytest.raises(InputError, match=rf"t\.csv: .*{message}"):
        read(content)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b c", "1,5", 'say "x"', "é", "x\ny"]), min_size=2, max_size=4), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(rows, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    text = table_text(file.getvalue().encode()).text
    assert [row.cells for row in split_rows(text, choose_delimiter(text))] == rows

"""The links table, as people save and type it."""

import math

import pytest

from fedflower.base.errors import InputError
from fedflower.clock.links import LinkTable

HEADER = "client,upload-mbps,download-mbps,latency-ms,images-per-second\n"
CLEAN = HEADER + "server,1000,800,0,\ndefault,10,50,20,200\nZürich,2.5,8,60,40\n"
NAMES = ["north", "Zürich"]


def resolved(folder, content, names=NAMES):
    (folder / "links.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return LinkTable.read(folder / "links.csv").resolve(names)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("2.5", "2,5"),
        CLEAN.replace(HEADER, "Site, Upload (Mbps), Download (Mbps), Latency (ms), Images per second\n"),
        "# measured in May\n" + CLEAN.replace("Zürich,2.5,8,60", "ZU\u0308RICH ,2.5 Mbps,8,60 ms") + "\n,,,,\n",
        CLEAN.replace("Zürich", "1"),
    ],
)
def test_every_form_gives_the_same_links(tmp_path, content):
    links = resolved(tmp_path, content)
    assert links.up.tolist() == [1.25e6, 312_500, 125e6]
    assert links.down.tolist() == [6.25e6, 1e6, 100e6]
    assert (links.latency.tolist(), links.speed.tolist()) == ([0.02, 0.06, 0], [200, 40, math.inf])
    assert not links.notes


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Zürich", "Zurch", "Did you mean"),
        ("2.5", "0", "line 4: upload-mbps"),
        ("2.5", "nan", "line 4: upload-mbps"),
        ("2.5", "2.5 MB/s", "line 4: upload-mbps"),
        ("2.5", "2,5", "more cells"),
        ("1000", '"1,000"', "thousands or a decimal"),
        ("upload-mbps", "upload MBps", "megabytes"),
        ("latency-ms", "latency-s", "unknown column"),
        ("default,10,50,20,200\n", "", "no upload-mbps for north"),
        ("default", "zürich", "two rows"),
        ("Zürich", "client,download-mbps,upload-mbps\nZürich", "line 4: upload-mbps"),
        (HEADER, "", "not a links table"),
    ],
)
def test_a_slip_is_named(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        resolved(tmp_path, CLEAN.replace(old, new))


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    with open(tmp_path / "links.csv", "wb") as file:
        file.truncate(95 * 10**6)
    monkeypatch.setattr("fedflower.clock.links.read_table", lambda *_: pytest.fail("it was read"))
    with pytest.raises(InputError, match="has 95 MB, and a links table may have 2 MB"):
        LinkTable.read(tmp_path / "links.csv")
    with pytest.raises(InputError, match="is a device"):
        LinkTable.read("/dev/zero")


def test_a_row_for_each_of_ten_thousand_clients_fits(tmp_path):
    rows = "".join(f"the-hospital-with-the-number-{client},12.5,100.25,20,200\n" for client in range(10_000))
    names = [f"the-hospital-with-the-number-{client}" for client in range(10_000)]
    assert resolved(tmp_path, HEADER + rows, names).up[:-1].tolist() == [12.5 * 125_000] * 10_000


def test_what_the_table_leaves_out_is_said(tmp_path):
    notes = resolved(tmp_path, "client,upload-mbps,download-mbps\ndefault,1,2\n").notes
    assert ["server's link" in notes[0], "leaves training out" in notes[1]] == [True, True]

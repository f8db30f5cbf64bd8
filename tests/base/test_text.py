import pytest

from fedflower.base.text import decode, decode_text, first_few


def table(*classes):
    return "file,label\n" + "".join(f"img/{row}.png,{classes[row % len(classes)]}\n" for row in range(12))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", ["a,café\nb,tea\n", table("кошка", "猫"), table("+AGE-", "~{ab~}")])
def test_unicode_is_read_exactly(text, encoding):
    decoded = decode(text.encode(encoding))
    assert decoded.text == text
    assert decoded.is_unicode


@pytest.mark.parametrize("text", ["", "é", "a,b\n\x1a"])
def test_the_shortest_files(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize(
    ("classes", "encoding"),
    [
        (("café", "thé"), "cp1252"),
        (("Empfänger", "Straße"), "cp1252"),
        (("São Paulo", "Brasília"), "cp1252"),
        (("età", "città"), "cp1252"),
        (("кошка", "собака"), "cp1251"),
        (("żółw", "łoś"), "cp1250"),
        (("γάτα", "σκύλος"), "cp1253"),
    ],
)
def test_what_windows_saves_is_read_and_marked_as_an_estimate(classes, encoding):
    decoded = decode(table(*classes).encode(encoding))
    assert decoded.text == table(*classes)
    assert not decoded.is_unicode


def test_the_encoding_is_named():
    assert decode(table("кошка", "собака").encode("cp1251")).encoding == "Windows-1251"


@pytest.mark.parametrize(("word", "encoding"), [("café", "utf-8"), ("São Paulo", "cp1252"), ("кошка", "cp1251")])
@pytest.mark.parametrize("rows_after", [0, 5000])
def test_the_only_accent_may_lie_megabytes_into_the_file(word, encoding, rows_after):
    text = "img/12345.png,cat\n" * 200_000 + f"a.png,{word}\n" + "img/12345.png,cat\n" * rows_after
    assert decode(text.encode(encoding)).is_unicode == (encoding == "utf-8")
    assert decode(text.encode(encoding), encoding).text == text


def test_a_code_page_replaces_only_an_estimate():
    assert decode("犬,猫".encode("shift_jis"), "shift_jis") == ("犬,猫", "shift_jis", 1)
    assert decode("犬,猫".encode(), "shift_jis").text == "犬,猫"
    assert not decode(table("кошка").encode("cp1251"), "utf-8").is_unicode


def test_a_long_list_names_its_first_few():
    assert first_few([]) == ""
    assert first_few("abc", 3) == "a, b, c"
    assert first_few(range(1502), 2, "; ") == "0; 1 and 1,500 more"
    assert first_few("abc", 2, "\n  ") == "a\n  b\n  and 1 more"

import os
import random
import stat
import subprocess
import sys

import pytest

from tokroof.errors import InputError
from tokroof.inputs.files import (
    check_writable,
    decode,
    parse_json,
    parse_toml,
    read_text,
    write_text,
)

TEXT = "café,1\nb,2\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_in_any_common_encoding(encoding, end):
    assert decode(TEXT.replace("\n", end).encode(encoding), "f") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("label", ["Café RTX™", "€", "São Paulo", "charset=cp1252 é"])
def test_symbols_in_a_short_file_are_not_garbled(label, encoding):
    text = "gpu;price;provider\n" + f"t4;1,5;{label}\n" * 3
    assert decode(text.encode(encoding), "f") == text


def test_an_estimate_of_a_built_in_model_imports_no_file_reader():
    code = (
        "import sys, tokroof; tokroof.estimate('llama-3.1-8b', 'h100');"
        "assert not {'charset_normalizer', 'dateutil'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_doubled_byte_order_mark_goes():
    assert decode(f"\ufeff{TEXT}".encode("utf-16"), "f") == TEXT


def test_a_binary_file_is_refused():
    with pytest.raises(InputError, match="not a text file"):
        decode(b"PK\x03\x04\x14\x00\x06\x00\x08\x81\x8d" * 9, "prices.xlsx")


def test_the_size_limit(tmp_path):
    (tmp_path / "f").write_text("x" * 100)
    assert len(read_text(tmp_path / "f", 100)) == 100
    with pytest.raises(InputError, match="over the limit of 99 B"):
        read_text(tmp_path / "f", 99)


@pytest.mark.parametrize("text", ["a\nb\nc", "a\nb\nc\n", "a\r\rc\r"])
def test_the_line_limit(tmp_path, text):
    (tmp_path / "f").write_bytes(text.encode())
    assert len(read_text(tmp_path / "f", limit_lines=3).splitlines()) == 3
    with pytest.raises(InputError, match="over the limit of 2 lines"):
        read_text(tmp_path / "f", limit_lines=2)


@pytest.mark.parametrize("name", ["no/such", ".", "a\0b", "x" * 5000], ids=lambda name: name[:7])
def test_a_bad_path_is_refused_in_words(tmp_path, name):
    for use in (read_text, check_writable, lambda path: write_text(path, "")):
        with pytest.raises(InputError, match="Can't"):
            use(tmp_path / name)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_json, "[" * 100 + "]" * 100),
        (parse_json, "[" * 200_000),
        (parse_toml, "a = " + "[" * 5000),
        (parse_toml, "a." * 30_000 + "a = 1"),
    ],
    ids=["json", "deep-json", "toml", "dotted-toml"],
)
def test_deep_nesting_is_refused(parse, text):
    with pytest.raises(InputError, match="nested over 64"):
        parse(text, "f")


def test_json_as_python_tools_write_it():
    assert parse_json('{"a": Infinity}', "f") == {"a": float("inf")}
    with pytest.raises(InputError, match="not valid JSON"):
        parse_json('{"a": 1', "f")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_text(tmp_path / "f", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_text(tmp_path / "f", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("f", "old")]


@posix
def test_a_rewritten_file_keeps_its_link_and_its_privacy(tmp_path):
    (tmp_path / "f").touch(mode=0o600)
    (tmp_path / "link").symlink_to(tmp_path / "f")
    write_text(tmp_path / "link", TEXT)
    assert read_text(tmp_path / "f") == TEXT
    assert stat.S_IMODE((tmp_path / "f").stat().st_mode) == 0o600


def test_any_bytes_are_parsed_or_refused():
    chance = random.Random(5)
    pieces = [bytes([byte]) for byte in b'{}[]":,=.\n\r\\a19e-\0\xff\xfe\x81'] + [b"9" * 5000]
    for _ in range(3000):
        data = b"".join(chance.choices(pieces, k=chance.randint(0, 10)))
        try:
            text = decode(data, "f")
            assert not {"\0", "\r"} & set(text)
            chance.choice([parse_json, parse_toml])(text, "f")
        except InputError:
            continue

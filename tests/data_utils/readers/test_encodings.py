"""From bytes to text."""

import gzip
import hashlib
import tracemalloc
from pathlib import Path

import pytest
from reading import asked, read, read_bytes, source_of

from data_utils.errors import DataError
from data_utils.sources.base import hash_of

# The code page that Excel saves a CSV file in, and its rows.
TABLES = {
    "Turkish": ("cp1254", ["Türkiye'nin başkenti neresidir?;Ankara'dır.", "Bugün hava nasıl?;Güneşli, yağmur yok."]),  # noqa: RUF001
    "Czech": (
        "cp1250",
        ["Jaké je hlavní město?;Praha.", "Máš rád řízek?;Ano, děkuji.", "Kde je nádraží?;Běžte rovně."],
    ),
    "Hungarian": ("cp1250", ["Mi Magyarország fővárosa?;Budapest.", "Milyen az idő?;Hűvös és esős."]),
    "French": ("cp1252", ["Où est le café?;Là, à gauche", "Quel âge as-tu?;J'ai vingt ans, ça va."]),
    "German": ("cp1252", ["Wie groß ist München?;Über eine Million.", "Schöne Grüße;Danke"]),
    "English": ("cp1252", ["It\u2019s fine;\u201cYes,\u201d he said", "What is a café?;A place for coffee."]),
    "Russian": ("cp1251", ["Какая сегодня погода;Солнечно", "Привет;Здравствуйте"]),
    "Greek": ("cp1253", ["Ποια είναι πρωτεύουσα της Ελλάδας;Αθήνα", "Καλημέρα;Γεια"]),
    "Japanese": ("shift_jis", ["今日の天気はどうですか;晴れです"]),
    "Chinese": ("gbk", ["今天天气怎么样;今天是晴天。"]),
    "Korean": ("cp949", ["오늘 날씨가 어떤지 알려 주시면 좋겠습니다;맑음"]),
}
FILLER = b"What is the capital of France?;Paris is the capital.\r\n"


def table(language, encoding=None, filler=0):
    usual, rows = TABLES[language]
    header, body = "prompt;chosen\r\n", "".join(f"{row}\r\n" for row in rows)
    return (header + FILLER.decode() * filler + body).encode(encoding or usual)


def expected(language):
    return [asked(*row.split(";")) for row in TABLES[language][1]]


@pytest.mark.parametrize("language", TABLES)
def test_a_table_as_excel_saves_it(language):
    assert read_bytes("rows.csv", table(language)) == expected(language)
    assert read_bytes("rows.csv.gz", gzip.compress(table(language))) == expected(language)
    assert read("rows.csv", encoding=TABLES[language][0]) == expected(language)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("language", ["Turkish", "Russian", "Chinese"])
def test_unicode_is_read_as_unicode_whatever_the_flag_says(language, encoding):
    assert read_bytes("rows.csv", table(language, encoding)) == expected(language)
    assert read("rows.csv", encoding="cp1252") == expected(language)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café est fermé", "cp1252"),
        ("Jaka była pogoda w piątek", "cp1250"),
        ("Какая сегодня погода в городе", "cp866"),
        ("今日の天気はどうですか", "euc_jp"),
        ("請問今天的天氣怎麼樣", "big5"),
        ("Le café est fermé", "mac_roman"),
        ("红", "gb18030"),
    ],
)
def test_a_file_of_one_row(text, encoding):
    assert read_bytes("rows.csv", f"prompt,chosen\n{text},a\n".encode(encoding)) == [asked(text, "a")]


@pytest.mark.parametrize(
    "text",
    [
        "It costs £5 a month",
        "A naïve approach",
        "a\xa0b is text",
        "Copyright © 2024 Acme™",
        "¿Cómo estás?",
        "Tromsø and Århus",
        "5 \xd7 3 = 15",
        "Perché è così",
        "see § 12",
    ],
    ids=range(9),
)
def test_windows_1252_with_few_signs_is_not_taken_for_a_rarer_encoding(text):
    assert read_bytes("rows.csv", f"prompt,chosen\n{text},yes\n".encode("cp1252")) == [asked(text, "yes")]


def test_a_sample_that_fits_several_encodings_alike_is_windows_1252():
    content = "prompt,chosen\n" + "Pokémon,yes\n" * 4000 + "voilà,yes\n"
    assert read_bytes("rows.csv", content.encode("cp1252"))[-1] == asked("voilà", "yes")


@pytest.mark.parametrize("flag", [None, "cp1252"])
def test_damage_does_not_turn_marked_utf8_or_nuls_into_another_encoding(flag):
    good, bad = read_bytes("rows.csv", b"\xef\xbb\xbfprompt,chosen\nred,cat\nna\xefve caf\xe9,x\n", encoding=flag)
    assert good == asked("red", "cat")
    assert "line 3, column 1: this is not UTF-8" in bad
    assert read_bytes("rows.csv", "prompt,chosen\nré,c\0\0t\n", encoding=flag) == [asked("ré", "c\0\0t")]


def test_the_flag_overrules_the_detection_and_the_log_shows_the_reading():
    Path("rows.csv").write_bytes(table("Hungarian"))
    source = source_of("rows.csv", encoding="cp1252")
    assert list(source.samples(False))[1]["prompt"] == "Milyen az idõ?"
    assert 'not UTF-8, so read as cp1252, with "áéõöû" (--data_encoding)' in source.notes()


def test_western_text_in_a_chinese_code_page_is_read_with_the_flag():
    assert read_bytes("rows.csv", table("French", "gb18030"), encoding="gb18030") == expected("French")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("language", "encoding"), [("Turkish", None), ("Japanese", None), ("Turkish", "utf-8")])
def test_the_first_accent_may_come_after_megabytes(language, encoding, pack):
    header, body = table(language, encoding).split(b"\r\n", 1)
    long_row = b"plain words " * 10_000 + b";a\r\n"
    assert read_bytes("rows.csv", pack(header + b"\r\n" + long_row * 50 + body))[50:] == expected(language)


def test_looking_for_the_first_accent_holds_little_of_the_file():
    Path("rows.csv").write_bytes(table("Czech", filler=600_000))
    tracemalloc.start()
    first = next(iter(source_of("rows.csv").samples(False)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.part.encoding == "cp1250"
    assert peak < Path("rows.csv").stat().st_size / 2


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "ID3 MZé",
        "+AGE-+AGI- ~{<:Ky2;S{#,~}",
        "\x1b$B\x1b(B \x01\x02\x03",
        "<meta charset=koi8-r> # coding: cp1251 é",
        "猫" * 400_000,
        "x" * (2**20 - 1) + "é",
    ],
    ids=range(7),
)
def test_valid_utf8_is_never_read_as_something_else(text):
    assert [row.text for row in read_bytes("rows.txt", f"{text}\n".encode())] == [text]


def test_a_byte_that_cannot_be_decoded_is_named_with_its_line():
    content = table("French", "utf-8") + b'a;"one\r\ncaf\xe9"\r\n'
    *good, bad = read_bytes("rows.csv", content)
    assert good == expected("French")
    assert bad.startswith("rows.csv, line 5, column 2: this is not UTF-8 text")
    assert "--data_encoding" in bad
    [bad] = read_bytes("rows.json", b'[{\n"prompt": "a",\n"chosen": "\x81"}]', encoding="cp1252")
    assert bad.startswith("rows.json, line 3, column 12: this is not CP1252 text")
    half_a_pair = b"\x00\xd8a\x00"
    with pytest.raises(DataError, match=r"line 1004: this is not UTF-16 text.*--data_encoding"):
        read_bytes("rows.csv", table("French", "utf-16", filler=1000) + half_a_pair)


@pytest.mark.parametrize("language", TABLES)
def test_only_what_the_first_release_could_not_read_right_has_a_new_fingerprint(language):
    for encoding in (None, "utf-8", "utf-16"):
        Path("rows.csv").write_bytes(content := table(language, encoding))
        released = hash_of([[[hashlib.sha256(content).hexdigest(), ".csv", None]], "", None])
        was_read_right = bool(encoding) or TABLES[language][0] in ("cp1252", "gbk")
        assert (source_of("rows.csv").fingerprint() == released) == was_read_right

import gzip
import tempfile

import pandas as pd
import pytest

from pft3a_fast.tables import CsvFormat, read_table

PLAIN_CSV = 'price,town,code\n1234.5,Zürich,007\n,"A, ""B""\nC",NA\n'

DIALECTS = {
    "byte-order mark": (PLAIN_CSV.encode("utf-8-sig"), {}),
    "empty lines": (f"\n{PLAIN_CSV}\n\n".encode(), {}),
    "whitespace lines": (PLAIN_CSV.replace("007\n", "007\n  \n").encode() + b" \t", {}),
    "a header that was also given": (PLAIN_CSV.encode(), {"header": ["price", "town", "code"]}),
    "rows of bare delimiters": (f"{PLAIN_CSV},,\n,,\n".encode(), {}),
    "no final newline": (PLAIN_CSV.rstrip().encode(), {}),
    "utf-16": (PLAIN_CSV.encode("utf-16"), {"encoding": "utf-16"}),
    "cp1252": (PLAIN_CSV.encode("cp1252"), {"encoding": "cp1252"}),
    "title": (f"Prices\n{PLAIN_CSV}".encode(), {"skip_rows": 1}),
    "footer": (f"{PLAIN_CSV}\nSource: a\n\nEnd\n\n".encode(), {"skip_footer": 2}),
    "no header": (PLAIN_CSV.partition("\n")[2].encode(), {"header": ["price", "town", "code"]}),
    "numeric missing marker": (PLAIN_CSV.replace("\n,", "\n-9.0,").encode(), {"missing": ["-9"]}),
    "thousands": (PLAIN_CSV.replace("1234.5", '"1,234.5"').encode(), {"decimal": "."}),
    "text missing marker": (PLAIN_CSV.replace("\n,", "\nask,").encode(), {"missing": ["ask"]}),
    "continental": (
        'price;town;code\r\n1.234,5;Zürich;007\r\n;"A, ""B""\nC";NA\r\n'.encode(),
        {"decimal": ","},
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_table_accepts_dialect(tmp_path, dialect):
    content, options = DIALECTS[dialect]
    (tmp_path / "t.csv").write_bytes(content)
    table = read_table(tmp_path / "t.csv", CsvFormat(**options))
    assert table["price"].fillna(-1).tolist() == [1234.5, -1]
    assert table["town"].tolist() == ["Zürich", 'A, "B"\nC']
    assert table["code"].tolist() == ["007", "NA"]


def test_read_table_infers_format_from_suffix(tmp_path):
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress(b"a\tb\n1\t2\n"))
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.tsv.gz"), pd.DataFrame({"a": [1], "b": [2]}))


def test_read_table_removes_transcoded_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(PLAIN_CSV.encode("utf-16")))
    assert read_table(tmp_path / "t.csv.gz", CsvFormat(encoding="utf-16"))["town"][0] == "Zürich"
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv.gz"]


def test_read_table_skips_whitespace_line_in_later_block(tmp_path):
    lines = [f"{row},{'x' * 1000}\n" for row in range(4000)]
    (tmp_path / "t.csv").write_text("".join(["a,b\n", *lines[:2500], "  \n", *lines[2500:]]))
    assert read_table(tmp_path / "t.csv")["a"].tolist() == list(range(4000))


def test_read_table_accepts_multiline_last_cell(tmp_path):
    (tmp_path / "t.csv").write_text('a,b\n1,"Dear all,\nyes, please"\n')
    assert read_table(tmp_path / "t.csv")["b"].tolist() == ["Dear all,\nyes, please"]


def test_read_table_keeps_empty_line_of_single_column(tmp_path):
    (tmp_path / "t.csv").write_text("a\n1\n\n3\n")
    assert read_table(tmp_path / "t.csv")["a"].fillna(0).tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"a,b\n", "no rows"),
        ("t.csv", b"a,b\n1,2\n3", "Line 3 has 1 cells, but the header has 2"),
        ("t.csv", b"a,b\n1,2,3\n", "starts with a row name"),
        ("t.csv", b"a,b\n1,2,\n", "end the header with it too"),
        ("t.xlsx", b"PK", "Save the table as CSV"),
        ("t.csv", b'a,b\n1,"two\n3,four\n5,six\n', "Line 2 has a stray quote"),
        ("t.csv", b'a,b\n0,1\n"1,two\n3,four\n"5,six\n', "Line 3 has a stray quote"),
        ("t.csv", b'a,b\r"1,two\r3,four\r"5",six\r', "Line 2 has a stray quote"),
        ("t.csv", b'a,"b\n1,2\n3,"4\n5,6\n', "Line 1 has a stray quote"),
        ("t.csv", b'a,b,c\n1,",2\n3,4,5\n6,",7\n', "quote on line 2 joins 3 rows"),
        ("t.csv", b'a,b\n1,"two\n' + b"3,four\n" * 400_000, "Line 2 has a stray quote"),
        ("t.csv", b"a,b\n1,2\n  \n3\n", "Line 4 has 1 cells"),
        ("t.csv", b"a,b\n1,2\n  \n\xff\n", "encoding='cp1252'"),
        ("t.csv", b"Title\na,b\n1,2\n", "pass skip_rows=1$"),
        ("t.csv", PLAIN_CSV.encode("cp1252"), "encoding='cp1252'"),
        ("t.csv", PLAIN_CSV.encode("utf-16"), "encoding='utf-16'"),
        ("t.csv.gz", gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-12], "cannot read"),
        ("t.parquet", PLAIN_CSV.encode(), "complete Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_table_explains_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / name)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_read_table_detects_delimiter(tmp_path, delimiter):
    (tmp_path / "t.csv").write_text(f'"a, b; c, d; e"{delimiter}f\n1{delimiter}2\n')
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.csv"), pd.DataFrame({"a, b; c, d; e": [1], "f": [2]}))


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
def test_read_table_detects_totals_after_many_blocks(tmp_path, suffix):
    content = b"name,amount\n" + b"abc,1\n" * 50_000 + b"Total,50000\n"
    path = tmp_path / f"t{suffix}"
    path.write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    with pytest.raises(ValueError, match="'Total,50000', pass skip_footer=1, and otherwise skip_footer=0"):
        read_table(path)
    assert len(read_table(path, CsvFormat(skip_footer=1))) == 50_000
    assert len(read_table(path, CsvFormat(skip_footer=0))) == 50_001


@pytest.mark.parametrize("last_row", ["Total,3,4", "New York,,", "2020-01-01 10:00,,"])
def test_read_table_keeps_last_row_that_resembles_footer(tmp_path, last_row):
    (tmp_path / "t.csv").write_text(f"group,a,b\nTotal,1,2\nMen,2,3\n{last_row}\n")
    assert len(read_table(tmp_path / "t.csv")) == 3


def test_read_table_does_not_suggest_footer_for_interior_error(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3\n4,5\n")
    with pytest.raises(ValueError, match=r"Line 3 has 1 cells, but the header has 2\. The header needs"):
        read_table(tmp_path / "t.csv")

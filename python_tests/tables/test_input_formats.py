"""The commands on files in other dialects, and the advice in their errors."""

import functools
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pft3a_fast.sklearn import PFT3AClassifier


@pytest.mark.parametrize("file_name", ["t.csv", "t.parquet"])
def test_model_remembers_notation(pft3a, run_fit, source, file_name):
    plain = source[:600].assign(age=source.age.mask(source.index % 9 == 0))
    plain["capital-gain"] += 1000
    marked = plain.fillna({"age": -999})
    identifiers = ["1.234", "-999", "10 000", "-1,5", "NA", " 07 "] * 100
    marked.assign(ref=identifiers).to_parquet("t.parquet")
    formatted = marked.assign(ref=identifiers)
    formatted["capital-gain"] = [f"{value:,}".replace(",", ".") for value in plain["capital-gain"]]
    formatted.to_csv("t.csv", sep=";", decimal=",", index=False)
    run_fit("t.csv", "--decimal", ",", "--missing=-999", "--ignore", "ref")

    estimator = PFT3AClassifier.load("model", adapt=False)
    expected = estimator.predict_proba(plain)
    assert_array_equal(estimator.predict_proba(marked), expected)
    pft3a("predict", "model", file_name, "--out", "out.csv", "--no-adapt", "--keep", "ref")
    actual = pd.read_csv("out.csv", dtype={"ref": str}, keep_default_na=False)
    assert_allclose(actual.iloc[:, 2:], expected, atol=1e-6)
    assert actual.ref.tolist() == identifiers


def replace_first_age(text, *cells):
    lines = text.splitlines(keepends=True)
    for index, cell in enumerate(cells, start=1):
        lines[index] = cell + lines[index][lines[index].index(",") :]
    return "".join(lines)


DIALECTS = {
    "title": lambda text: "|a remark\n" + text,
    "title and a gap": lambda text: "Report, 2024\n\n" + text,
    "title after a gap": lambda text: "\n\nReport on income\n" + text,
    "padded title": lambda text: "Report,,,\n,,,\n" + text,
    "title of full width": lambda text: "Report,for,the,board\n" + text,
    "title with a quote": lambda text: '"Report\n' + text,
    "title and tabs": lambda text: "Report, final\n" + text.replace(",", "\t"),
    "title and colons": lambda text: "Report\n" + text.replace(",", ":"),
    "whitespace above": lambda text: "  \n" + text,
    "delimiter hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "preamble longer than the table": lambda text: "label,income\n" + "key,value\n" * 200 + text,
    "footnote": lambda text: text + "\nSource: census\n\n",
    "footnote with a quote": lambda text: text + '"Provisional\n',
    "wide footnote": lambda text: text + "a,b,c,d,e\n",
    "padded footnote": lambda text: text + ",,,\nSource: census 1994,,,\n,,,\n",
    "totals": lambda text: text + "Total,,6000,\n",
    "totals and a footnote": lambda text: text + ",Total,6000,37\n\n(150 rows)\n",
    "second table": lambda text: text + "\ncode,meaning\n1,yes\n2,no\n",
    "title and footnote": lambda text: ("Report\n\n" + text + "End of report\n").replace("\n", "\r\n"),
    "colons": lambda text: text.replace(",", ":"),
    "spaces": lambda text: text.replace(",", " "),
    "cp1252": lambda text: text.replace("Male", "Mâle").encode("cp1252"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with a title and totals": lambda text: f"Report\n{text}Total,,6000,\n".encode("utf-16"),
    "marker": lambda text: replace_first_age(text, "#####"),
    "spreadsheet error": lambda text: replace_first_age(text, "#DIV/0!"),
    "boolean marker": lambda text: replace_first_age(text, "FALSE"),
    "several markers": lambda text: replace_first_age(text, "not asked", "-x-", "refused"),
    "thousands points": lambda text: text.replace(",", ";").replace(";40;", ";2.080;"),
    "decimal commas": lambda text: text.replace(",", ";").replace(";40;", ";40,5;"),
    "thousands spaces": lambda text: text.replace(",40,", ",2 080.5,"),
    "euros": lambda text: text.replace(",40,", ',"2.080,50 €",'),
}
PREDICT_DIALECTS = [name for name in DIALECTS if name != "boolean marker"]  # predict reads FALSE as 0
OPTION_PATTERN = r"--[a-z-]+[ =](?:'[^']*'|[\w:-]+)"


def follow_advice(run_command, error_count):
    """Add the first options that each error suggests, for `error_count` errors. Return the next run's output."""
    options = []
    for _ in range(error_count):
        with pytest.raises(SystemExit) as error:
            run_command(*options)
        options += shlex.split(re.search(rf"{OPTION_PATTERN}( {OPTION_PATTERN})*", str(error.value))[0])
    return run_command(*options)


def count_expected_errors(dialect):
    return {"title and footnote": 2, "utf-16 with a title and totals": 3}.get(dialect, 1)


@pytest.fixture
def write_dialect(source, pft3a):
    """A function that writes 150 rows to `t.csv` in a dialect, and to `plain.csv`."""

    def write_files(dialect):
        text = source[["age", "sex", "hours-per-week", "income"]][:150].to_csv(index=False)
        Path("plain.csv").write_text(text)
        content = DIALECTS[dialect](text)
        Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())

    return write_files


@pytest.mark.parametrize("dialect", DIALECTS)
def test_fit_succeeds_with_advice(run_fit, write_dialect, dialect):
    write_dialect(dialect)
    output = follow_advice(functools.partial(run_fit, "t.csv"), count_expected_errors(dialect))
    assert "on 150 rows" in output
    assert "numbers: 'age', 'hours-per-week'\n  categories: 'sex'\n" in output


@pytest.mark.parametrize("dialect", PREDICT_DIALECTS)
def test_predict_succeeds_with_advice(pft3a, run_fit, write_dialect, dialect):
    write_dialect(dialect)
    run_fit("plain.csv")
    run_predict = functools.partial(pft3a, "predict", "model", "t.csv", "--out", "out.csv", "--no-adapt")
    assert "Wrote 150 predictions" in follow_advice(run_predict, count_expected_errors(dialect))


def test_predict_names_feedback_file_in_other_format(pft3a, run_fit, write_dialect):
    write_dialect("title")
    run_fit("plain.csv")
    with pytest.raises(SystemExit, match=r"t\.csv.*--feedback file must have the target's format"):
        pft3a("predict", "model", "plain.csv", "--out", "out.csv", "--feedback", "t.csv")


def test_fit_reads_formatted_numbers_as_plain_numbers(pft3a, run_fit, source):
    plain = source[["age", "capital-gain", "hours-per-week", "income"]][:300]
    formats = {"age": "{} years", "capital-gain": "${:,.2f}", "hours-per-week": "{:.1f}%"}
    formatted = plain.assign(**{name: plain[name].map(template.format) for name, template in formats.items()})
    for name, table in {"plain": plain, "formatted": formatted}.items():
        table.to_csv("t.csv", index=False)
        output = run_fit("t.csv")
        pft3a("predict", "model", "t.csv", "--out", f"{name}.csv")
    assert "units: 'age' in year, 'capital-gain' in $, 'hours-per-week' in %" in output
    assert Path("formatted.csv").read_text() == Path("plain.csv").read_text()


@pytest.mark.parametrize(("decimal", "hours"), [(",", 1040), (".", 1.04)])
def test_predict_requires_decimal_for_ambiguous_point(pft3a, run_fit, source, decimal, hours):
    source[["age", "hours-per-week", "income"]][:150].to_csv("source.csv", index=False)
    run_fit("source.csv")
    Path("t.csv").write_text("age;hours-per-week\n30;40\n31;1.040\n")
    with pytest.raises(SystemExit, match=r"'hours-per-week'.*'1\.040'.*--decimal"):
        pft3a("predict", "model", "t.csv", "--out", "actual.csv")
    pft3a("predict", "model", "t.csv", "--out", "actual.csv", "--decimal", decimal)
    Path("plain.csv").write_text(f"age;hours-per-week\n30;40\n31;{hours}\n")
    pft3a("predict", "model", "plain.csv", "--out", "expected.csv")
    assert Path("actual.csv").read_text() == Path("expected.csv").read_text()


@pytest.mark.parametrize("label", ["income", "<=50K"])
def test_fit_advises_header_option(run_fit, source, label):
    table = source[["age", "sex", "income"]][:150]
    table.to_csv("t.csv", index=False, header=False)
    with pytest.raises(SystemExit, match=r"no header line.*--header"):
        run_fit("t.csv", "--label", label)
    assert "on 150 rows" in run_fit("t.csv", "--header", *table)

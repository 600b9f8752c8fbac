"""Random tables, written by Python's csv module or by openpyxl in random dialects, read back unchanged."""

import csv
import gzip
import io
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import varinv

NAMES = ["time", "signal", "Dose", "site", "x_1", "Größe", "rate (1/s)", "a,b", "line\nbreak", 'the "x"', "Na", "w;z"]
LABELS = ["AA", "Aa", "aa", "none", "Na", "South East", "Mühle", "x;y", "a, b", 'say "hi"', "two\nlines", "a|b", "5%"]
LABELS += ["run 7", "2024-03-01", "A1", "it's", "tab\there"]
NUMERIC_LABELS = ["1.10", "007", "1E2"]
NUMBER_FORMATS = ["{:.2f}", "{:.5f}", "{:.6e}", "{:.4E}", "{!r}", "{:+.1f}", "{:,.2f}", "{:.0f}", "{:.3f}", "{:g}"]
MISSING_MARKERS = ["NA", "NaN", "#N/A", "null", ""]
TITLES = ["Measurement report", "Run 7 of 12, saved 2024-01-02 by the operator", "# exported: yesterday", '"Open quote']
DIALECTS = [
    (",", "."),
    (",", ","),
    (";", "."),
    (";", ","),
    ("\t", "."),
    ("\t", ","),
    ("|", "."),
    (" ", "."),
    (" ", ","),
]


@dataclass
class RandomTable:
    names: list[str]
    columns: list[list]  # of strings, or of floats with None for missing
    formats: list[str | None]  # None for a column of labels
    has_header: bool = True


def make_labels(rng, row_count):
    labels = rng.choices(LABELS + NUMERIC_LABELS * rng.randint(0, 1), k=row_count)
    labels[0] = labels[-1] = rng.choice(["AA", "South East", "a, b"])
    return labels


def make_numbers(rng, row_count, number_format, may_be_missing):
    scale = 10 ** rng.randint(-1, 5)
    numbers = [float(number_format.format(rng.gauss(0, scale)).replace(",", "")) for _ in range(row_count)]
    return [None if may_be_missing and row > 0 and rng.random() < 0.2 else x for row, x in enumerate(numbers)]


def make_table(rng):
    """At least one column is complete, so no row is blank."""
    row_count = rng.choice([3, 8, 30, 300])
    formats = rng.choices(NUMBER_FORMATS, k=rng.randint(1, 5)) + [None] * rng.randint(0, 2)
    columns = [
        make_numbers(rng, row_count, number_format, j > 0 and rng.random() < 0.3)
        if number_format
        else make_labels(rng, row_count)
        for j, number_format in enumerate(formats)
    ]
    order = rng.sample(range(len(formats)), len(formats))
    if len(formats) == 1:  # One column does not reveal its separator, so it is not quoted against it.
        return RandomTable([rng.choice(NAMES[:6])], columns, [formats[0].replace(",", "")])
    return RandomTable(rng.sample(NAMES, len(formats)), [columns[j] for j in order], [formats[j] for j in order])


def format_column(rng, column, number_format, separator, decimal):
    if not number_format:
        return column
    marker = rng.choice(MISSING_MARKERS[:-1] if separator == " " else MISSING_MARKERS)
    number_format = number_format.replace(",", "") if separator == " " else number_format
    marks = str.maketrans(".,", ",.") if decimal == "," else {}
    return [marker if x is None else number_format.format(x).translate(marks) for x in column]


def write_text(rng, table):
    separator, decimal = rng.choice(DIALECTS)
    line_ending = rng.choice(["\n", "\r\n", "\r"])
    stream = io.StringIO(newline="")
    # Between spaces a tab is a separator too, so there all text is quoted.
    quotes_all = rng.random() < 0.25 or (separator == " " and None in table.formats)
    quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
    writer = csv.writer(stream, delimiter=separator, quoting=quoting, lineterminator="\r\n")
    table.has_header = rng.random() < 0.8
    if table.has_header and rng.random() < 0.4:
        stream.write(rng.choice(TITLES) + "\r\n\r\n")
    if table.has_header:
        writer.writerow(table.names)
    if table.has_header and rng.random() < 0.2:
        writer.writerow(["mV"] * len(table.names))
    columns = [format_column(rng, *column, separator, decimal) for column in zip(table.columns, table.formats)]  # noqa: B905
    trailing_cells = [""] if separator != " " and rng.random() < 0.15 else []
    for row in zip(*columns, strict=True):
        writer.writerow([*row, *trailing_cells])
        if rng.random() < 0.02:
            stream.write(rng.choice(["", "# a comment"]) + "\r\n")
    text = stream.getvalue().replace("\r\n", line_ending).removesuffix(rng.choice(["", line_ending]))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    Path("table").write_bytes(gzip.compress(text.encode(encoding)) if rng.random() < 0.2 else text.encode(encoding))
    return text, decimal


def write_workbook(rng, table):
    workbook = openpyxl.Workbook()
    first_row, first_column = rng.randint(1, 4), rng.randint(1, 30)
    for j, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        for i, value in enumerate([name, *column]):
            workbook.active.cell(first_row + i, first_column + j, value)
    workbook.save("table")


def read_table(decimal):
    """Numbers such as 1,234 may need the decimal mark to be stated, but must never be misread."""
    try:
        return varinv.read("table")
    except varinv.InputError as error:
        if "decimal point or" not in str(error):
            raise
    return varinv.read("table", decimal={".": "point", ",": "comma"}[decimal])


def assert_reads_back(table, description, decimal=".", relative_tolerance=0.0):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*so the column was read as text")
        actual = read_table(decimal)
    names = tuple(table.names) if table.has_header else tuple(f"c{j + 1}" for j in range(len(table.names)))
    if not table.has_header and not isinstance(actual, varinv.Table):
        actual = varinv.Table.of(actual.reshape(len(actual), -1), names)
    assert (actual.names, actual.shape) == (names, (len(table.columns[0]), len(names))), description
    for name, column, number_format in zip(names, table.columns, table.formats, strict=True):
        if number_format:
            expected = np.array(column, float)
            np.testing.assert_allclose(actual[name], expected, rtol=relative_tolerance, err_msg=description)
        else:
            assert [cell.replace("\t", " ") for cell in actual[name]] == [c.replace("\t", " ") for c in column], (
                description
            )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_text_round_trip(first_seed):
    for seed in range(first_seed, first_seed + 250):
        rng = random.Random(seed)
        table = make_table(rng)
        text, decimal = write_text(rng, table)
        assert_reads_back(table, f"seed {seed}: {text[:400]!r}", decimal)


@pytest.mark.filterwarnings("error")
def test_workbook_round_trip():
    for seed in range(30):
        rng = random.Random(seed)
        table = make_table(rng)
        write_workbook(rng, table)
        assert_reads_back(table, f"seed {seed}", relative_tolerance=1e-15)  # openpyxl writes 16 digits.

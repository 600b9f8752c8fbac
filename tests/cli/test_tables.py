"""Labels, skipped rows, roles, blocks, workbooks and arrays as columns."""

import numpy as np
import openpyxl
import pytest
import scipy.io
from problems import get_measurement_path
from pytest import approx

LINE = {"model": "y ~ a*x", "start": "a=1", "method": "lsq"}
X = np.arange(1.0, 9)
Y = 2 * X + 0.01 * (-1) ** X
SLOPE = X @ Y / (X @ X)
ROWS = "".join(f"{x},{y}\n" for x, y in zip(X, Y, strict=True))


def fit_line(varinv, content, name="d.csv", **options):
    return varinv.run_json("fit", name if content is None else varinv.write_file(name, content), **LINE | options)


def get_fit_error(varinv, content, name="d.csv", **options):
    process = varinv.run("fit", name if content is None else varinv.write_file(name, content), **LINE | options)
    assert process.returncode == 2, process.stdout
    return process.stderr


def format_groups(labels):
    """The slope of each group is its position, from 1."""
    rows = [f"{label},{x},{k * x + 0.01 * (-1) ** x}\n" for k, label in enumerate(labels, 1) for x in range(1, 9)]
    return "g,x,y\n" + "".join(rows)


def get_slopes(results):
    return {result["set"]: round(result.mean[0], 1) for result in results}


@pytest.mark.parametrize(
    "labels",
    [
        ["AA", "Aa", "aa"],
        ["none", "NA", "-"],
        ["1.1", "1.10", "1E2", "007"],
        ["101", "102", "blank"],
        ["blank", "101", "102"],
        ["A", "#2", "5%"],
        ["#1", "#2"],
        ["Male", "Female", "Total"],
        ['"two\nlines"', '"#b"', "Sample 1 #2"],
        ["12345678901234567890", "12345678901234567891"],
    ],
)
def test_labels_are_text_as_typed(varinv, labels):
    expected = {label.strip('"'): k for k, label in enumerate(labels, 1)}
    assert get_slopes(fit_line(varinv, format_groups(labels), by="g")) == expected


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["Mühle", "Möhle"]),
        ("utf-16", ["µ", "試料"]),
        ("cp1251", ["Контроль", "Образец"]),
        ("utf-8", ["µV", "a"]),
    ],
)
def test_labels_are_decoded(varinv, encoding, labels):
    assert list(get_slopes(fit_line(varinv, format_groups(labels).encode(encoding), by="g"))) == labels


def test_equivalent_labels_merge_and_similar_labels_warn(varinv):
    assert get_slopes(fit_line(varinv, format_groups(["\u00e9", "e\u0301"]), by="g")) == {"\u00e9": 1.5}
    assert fit_line(varinv, format_groups(["North", "NORTH."]), by="g")[0].has_warning(
        "'North' and 'NORTH.' are separate"
    )
    assert not fit_line(varinv, format_groups(["North", "South"]), by="g")[0].has_warning("separate")
    assert list(get_slopes(fit_line(varinv, format_groups([f"{1:.18e}", f"{2.5:.18e}"]), by="g"))) == ["1", "2.5"]


@pytest.mark.parametrize(
    ("labels", "where", "slope"),
    [
        (["none", "low"], "g!=none", 2),
        (["none", "5"], "g!=none", 2),
        (["AA", "Aa", "aa"], "g=Aa", 2),
        (["cold", "warm"], "g == WARM", 2),
        (["1.1", "1.10"], "g='1.10'", 2),
        (["1.1", "1.10"], "g=1.1", 1.5),
        (["blank", "1", "5.0"], "g!=blank,g>2", 3),
        (["", "a"], "g!=''", 2),
    ],
)
def test_where_compares_labels(varinv, labels, where, slope):
    assert fit_line(varinv, format_groups(labels), where=where).mean == approx([slope], abs=0.01)


def test_where_reports_an_unknown_label_and_text_in_a_comparison(varinv):
    assert fit_line(varinv, format_groups(["a", "b"]), where="g!=c").has_warning("g is never 'c'")
    assert "line 2, column 1: 'blank'" in get_fit_error(varinv, format_groups(["blank", "1"]), where="g>0")


def test_noise_groups_are_labels_as_typed(varinv):
    result = fit_line(varinv, format_groups(["AA", "aa"]), columns="noise-group=g", method=None, noise="gaussian")
    assert {"sigma(AA)", "sigma(aa)"} <= result.hyper.keys()


@pytest.mark.parametrize("identifiers", ["123456pq", "pq345678", "123p5678", ["1", "2.x", "#DIV/0!", "NA", "", *"678"]])
@pytest.mark.parametrize("template", ["{0},{1}", "{1},{0}"])
def test_an_unused_column_drops_no_row(varinv, identifiers, template):
    lines = [template.format(*cells) for cells in zip(["id", *identifiers], ["x,y", *ROWS.split()], strict=True)]
    result = fit_line(varinv, "\n".join(lines))
    assert (len(result.fitted), result.mean[0]) == (8, approx(SLOPE)) and not result.has_warning("d.csv")


def test_text_in_a_row_that_where_drops_is_ignored(varinv):
    text = "x,y\n0,<LOD\n" + ROWS
    assert fit_line(varinv, text, where="x>0").mean == approx([SLOPE])
    assert "line 2, column 2: '<LOD' is not a number" in get_fit_error(varinv, text)


LABELLED_ROWS = "".join(f"a,{row}\n" for row in ROWS.split())


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("x,y\n" + ROWS + "Total,72\nMean,9\n", "lines 10 to 11 were not read"),
        ("x,y\n" + ROWS + "Temperature,25\n", "line 10 was not read"),
        ("x,y\n" + ROWS + ",72\n", "line 10 was not read"),
        ("x,y\n" + ROWS + "\nGain,40\n", "line 11 was not read"),
        ("x,y\n" + ROWS + "n.d.,n.d.\n", "line 10 was not read"),
        ("x,y\nblank,0.1\n" + ROWS, "line 2 was not read as data: 'blank'"),
        ("g,x,y\n" + LABELLED_ROWS + "Total,,72\n", "line 10 was not read"),
        ("g,x,y\n" + LABELLED_ROWS + "Gesamt,36,72\n", "line 10 was not read"),
        ("g,x,y\n" + LABELLED_ROWS + "Source: own data,,\n", "line 10 was not read"),
        ("g,x,y\na,NA,NA\n" + LABELLED_ROWS, "line 2 was not read"),
        ("g,x,y\n" + LABELLED_ROWS + "#b,1,9\n", "commented out, from line 10"),
        ("x,y\n" + ROWS + "u,v\n1,9\n", "line 10 has no numbers, so it starts block 2"),
    ],
)
def test_each_skipped_row_is_reported(varinv, text, warning):
    result = fit_line(varinv, text)
    assert (len(result.fitted), result.mean[0]) == (8, approx(SLOPE)) and result.has_warning(warning)


def test_a_commented_out_row_of_numbers_stays_a_comment(varinv):
    result = fit_line(varinv, "x,y\n#1,9\n" + ROWS + "#9,99\n")
    assert result.mean == approx([SLOPE]) and not result.has_warning("d.csv")


def format_matrix(matrix, header, index, separator):
    rows = [[*index.format(i, i + 1).split(), *map(str, row)] for i, row in enumerate(matrix)]
    return header + "\n" + "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("matrix_header", "data_header", "index", "separator"),
    [
        (",0,1,2", ",0", "{0}", ","),
        ("0,1,2", "0", "", ","),
        ("Unnamed: 0,a,b,c", "Unnamed: 0,d", "{0}", ","),
        (",400,500,600", ",a", "{0}", ","),
        ('"","V1","V2","V3"', '"","x"', '"{1}"', ","),
        ('"V1" "V2" "V3"', '"x"', '"{1}"', " "),
        ("name,a,b,c", "name,d", "row{1}", ","),
    ],
)
def test_exports_of_r_and_pandas(varinv, matrix_header, data_header, index, separator):
    values = np.random.default_rng(0).standard_normal((12, 4))
    matrix = varinv.write_file("H.csv", format_matrix(values[:, :3], matrix_header, index, separator))
    data = varinv.write_file("d.csv", format_matrix(values[:, 3:], data_header, index, separator))
    assert varinv.solve(matrix, data, method="lsq").mean == approx(
        np.linalg.lstsq(values[:, :3], values[:, 3], None)[0]
    )


def test_a_first_row_that_may_be_a_default_header(varinv):
    data = varinv.write_file("d.csv", "0\n1.5\n2.5\n4.5\n")
    assert varinv.solve(varinv.write_file("H.csv", "0,1\n1.0,1.5\n2.0,1.0\n3.5,1.0\n"), data, method="lsq").has_warning(
        "header=False"
    )
    result = varinv.solve(varinv.write_file("H.csv", "0,1\n0.5,1\n1,1\n2,1\n"), data, method="lsq")
    assert len(result.fitted) == 4 and not result.has_warning("header")


T = np.linspace(0, 1, 12)
COLUMNS = {"t": T, "d": np.sin(5 * T), "sigma": 0.1 + T, "other": np.cos(T), "index": np.arange(12)}
BLUR = {"kernel": "blur:0.3", "grid": "0:1:3", "method": "lsq"}


@pytest.mark.parametrize(
    ("header", "order", "has_warning"),
    [
        ("signal,time", "d t", False),
        ("y,x", "d t", False),
        ("Intensity (a.u.),echo_time [ms]", "d t", False),
        ("volts,time/s", "d t", True),
        ("y,intensity", "t d", False),
        ("Signal,decay", "t d", False),
        ("depth,time", "t d", False),
        ("signal_error,signal,time", "sigma d t", False),
        ("a,b,sd", "t d sigma", False),
        ("counts,temperature,t", "d other t", False),
        (",a,b", "index t d", False),
        (",a", "t d", False),
    ],
)
def test_header_names_precede_the_column_order(varinv, header, order, has_warning):
    roles = order.split()
    table = np.column_stack([COLUMNS[role] for role in roles])
    result = varinv.solve(None, varinv.write_file("d.csv", format_matrix(table, header, "", ",")), **BLUR)
    columns = ",".join(f"{role}={j}" for j, role in enumerate(roles, 1) if role in ("t", "d", "sigma"))
    assert result.mean == approx(varinv.solve(None, table, columns=columns, **BLUR).mean)
    assert result.has_warning("header's names") == has_warning


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("exampleDataGamry.DTA", "block 2 of 2, lines 449 to 520, 72 rows; t=3, d=4, imag=5"),
        ("exampleDataBioLogic.mpt", "t=1, d=2, imag=-c3"),
        ("exampleDataAutolab.txt", "t=1, d=5, imag=6"),
        ("exampleDataVersaStudio.par", "t=10, d=15, imag=16"),
        ("1ZARC.csv", "t=2, d=3, imag=4"),
    ],
)
def test_impedance_exports_need_no_columns(varinv, name, roles):
    options = {"kernel": "drt", "grid": "log:1e-4:1:4", "method": "lsq"}
    assert roles in varinv.run("solve", get_measurement_path(f"eis/{name}"), **options).stdout


def test_a_name_matches_without_its_unit(varinv):
    assert fit_line(varinv, "X (mm),y/V\n" + ROWS).mean == approx([SLOPE])


def test_the_only_block_with_the_columns_is_selected(varinv):
    other = "Calibration\nu,v\n" + "1,5.5\n" * 20
    assert fit_line(varinv, other + "Sample\nx,y\n" + ROWS + other).mean == approx([SLOPE])
    assert "title 'B'; columns 1 x, 2 y" in get_fit_error(varinv, "A\nx,y\n" + ROWS + "B\nx,y\n" + ROWS)
    assert "2 blocks" in get_fit_error(varinv, "x,y\n" + ROWS + "page two\n" + ROWS)
    wide = "".join(f"{row},1,2\n" for row in ROWS.split())
    assert "2 blocks" in varinv.get_input_error(None, varinv.write_file("d.csv", wide + "errors\n" + ROWS), **BLUR)


def write_workbook(varinv, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(varinv.directory / "d.xlsx")


SHEET = [("x", "y"), *zip(X, Y, strict=True)]


def test_a_sheet_is_selected_by_name_number_or_columns(varinv):
    write_workbook(varinv, Notes=[("text",)], Other=[("u", "v"), (1, 2)], Data=[("Title",), (), *SHEET], Hidden=SHEET)
    for name in ("d.xlsx", "d.xlsx:data", "d.xlsx:3", "d.xlsx:Hidden"):
        assert fit_line(varinv, None, name).mean == approx([SLOPE])
    assert "no sheet 'Z'; the sheets are: 1 'Notes', 2 'Other'" in get_fit_error(varinv, None, "d.xlsx:Z")
    write_workbook(varinv, A=SHEET, B=[*SHEET[:4], ("Again",), *SHEET])
    assert "2 sheets hold numbers; choose one, as in 'd.xlsx:B'" in get_fit_error(varinv, None, "d.xlsx")
    assert fit_line(varinv, None, "d.xlsx:B:Again").mean == approx([SLOPE])


@pytest.mark.parametrize(("cell", "text"), [("=1+1", "=formula without"), ("1,234", "1,234"), (True, "TRUE")])
def test_a_bad_worksheet_cell_is_named_by_its_row(varinv, cell, text):
    write_workbook(varinv, A=[("two\nlines",), (), *SHEET[:3], (3, cell), (4, "8,5")])
    assert f"line 6, column 2: '{text}" in get_fit_error(varinv, None, "d.xlsx")


def test_a_truncated_workbook_is_rejected(varinv):
    write_workbook(varinv, A=SHEET)
    assert "corrupt" in get_fit_error(varinv, (varinv.directory / "d.xlsx").read_bytes()[:-30], "d.xlsx")


@pytest.mark.parametrize("name", ["d.mat", "d.npz"])
def test_arrays_are_columns(varinv, name):
    arrays = {"x": X, "y": Y[:, None], "gain": 4.0, "run": X > 4, "image": np.ones((3, 3)), "short": X[:3]}
    if name == "d.mat":
        scipy.io.savemat(varinv.directory / name, arrays | {"info": {"a": 1}})
    else:
        np.savez(varinv.directory / name, **arrays)
    assert fit_line(varinv, None, name, model="y ~ a*x*gain").mean == approx([SLOPE / 4])
    assert [len(result.fitted) for result in fit_line(varinv, None, name, by="run", where="x>1")] == [3, 4]
    assert "no array 'z'" in get_fit_error(varinv, None, name, model="y ~ a*z")
    assert "image is 3 by 3" in get_fit_error(varinv, None, name, model="y ~ a*image")
    assert "short has 3 values, but y has 8" in get_fit_error(varinv, None, name, model="y ~ a*short")

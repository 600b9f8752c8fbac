"""Text tables, their dialects and blocks, and .npy files, read through the command."""

import gzip
import io
import os
import subprocess

import numpy as np
import pytest
from problems import get_measurement_path, make_blur_problem
from pytest import approx
from reference import assert_same

NUMBERS = [[1.5, 2.25], [3, 0.004]]


def read_table(varinv, content, name="t.csv", **options):
    """Returns the table as the command read it, reconstructed from fit.csv."""
    path = varinv.write_file(name, content) if content is not None else name
    varinv.run(
        "solve", path, each=True, kernel="blur:1", grid="0:1:2", prior="identity", sigma=1, eta=1, out=".", **options
    ).check_returncode()
    fit = np.genfromtxt(
        varinv.directory / "fit.csv", delimiter=",", skip_header=1, usecols=(1, 2, 3), ndmin=2, encoding="latin-1"
    )
    rows = int(fit[:, 0].max())
    return np.column_stack([fit[:rows, 1], fit[:, 2].reshape(-1, rows).T])


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2.25\n3,0.004\n",
        "1,5;2,25\n3;0,004",
        "\ufeff1.5,2.25\n3,0.004\n",
        "a,b\r\n1.5,2.25\r\n3,0.004\r\n",
        "1.5 2.25\r3 4.0D-03\r",
        "1,5\t2,25\n3\t4e-3\n",
        "  1,5   2,25\n  3     0,004\n",
        '"a, b","c"\n"1,5","2,25"\n"3","0,004"\n',
        "1.5, 2.25,\n3, .004,\n",
        "Run 7 of 12\nsaved 2024-01-02\n\nx;y\n\n1.5;2.25\n;\n3.;+0.004\n\nend of data\n",
        "# note\n1.5 2.25 # first\n% more\n3\t\t0.004\n",
        "x,y,z\n-,-,-\n1.5,2.25,\n3,0.004,\n",
        "sep=|\n1.5|2.25\n3|0.004\n",
        'x,y,note\n1.5,2.25,\n3,0.004,"late, noisy"\n',
        "x,y\ns,V\n1.5,2.25\n3,0.004\nTotal,2.254\n",
        "\t1.5\t2.25\t\n\t3\t0.004\t\n",
        b"x,\xb5V\n1.5,2.25\n3,0.004\n",
        "x\t\u00b5V\r\n1.5\t2.25\r\n3\t0.004\r\n".encode("utf-16"),
        b"\xfe\xff" + "1.5,2.25\n3,0.004\n".encode("utf-16-be"),
        gzip.compress(b"1.5,2.25\n3,", mtime=0) + gzip.compress(b"0.004\n", mtime=0),
        '"x\n(s)",y,note\n1.5,2.25,"a\n7,8"\n3,0.004,5" pipe\n',
        '"Run 5\n1.5,2.25\n3,0.004\n',
        "\uff11\uff0e\uff15,2.25\n3,0.004\n",
        "Gain 40\nT2Max 9\n\n1.5 2.25\n3 0.004\n",
        '"","x","y"\n"1",1.5,2.25\n"2",3,0.004\n',
        '1.5,2.25,"\n3,0.004,"\n',
        "1.5,\u00a02.25\n3,0.004\u00a0\n",
        "signal,time\n2.25,1.5\n0.004,3\n",
    ],
)
def test_dialects_give_the_same_numbers(varinv, text):
    assert read_table(varinv, text).tolist() == NUMBERS


@pytest.mark.parametrize("text", ['1.5,"1,234.5"\n\u22123,7\n', "1,5;1.234,5\n-3;7\n", "1,5;1\u00a0234,5\n-3;7\n"])
def test_thousands_marks(varinv, text):
    assert read_table(varinv, text).tolist() == [[1.5, 1234.5], [-3, 7]]


def test_the_locale_has_no_effect(varinv):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", varinv.directory / "de_DE.UTF-8"], check=True)
    german = os.environ | {"LOCPATH": str(varinv.directory), "LC_ALL": "de_DE.UTF-8"}
    assert read_table(varinv, "1.5,2.25\n3,0.004\n", process={"env": german}).tolist() == NUMBERS


ROWS = "".join(f"{k}.5,{k}.25\n" for k in range(6))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5;2,25\n3\n", "line 2, column 2"),
        (ROWS + "7\n" + ROWS, "line 7, column 2"),
        ("7\n" + ROWS, "line 1, column 2"),
        (ROWS + "1,2,3\n", "line 7, column 3"),
        (ROWS + "1.5,2.2x\n" + ROWS, "line 7, column 2: '2.2x' is not a number"),
        (ROWS + "1.5.1,2\n", "line 7, column 1"),
        (ROWS + "oops,2\n" + ROWS, "line 7, column 1"),
        (ROWS + "#DIV/0!,2\n", "line 7, column 1"),
        ("about 1.5,2\n" + ROWS, "line 1, column 1"),
        ("-1.5-,2\n-2.5-,3\n1,2\n", "line 1, column 1"),
        (ROWS + "1,inf\n", "line 7: a datum is infinite"),
        (ROWS + ",3\n", "line 7: t is missing"),
        (ROWS + "again\n" + ROWS, "2: lines 8 to 13"),
        (ROWS + "again\n1,2\n", "2 blocks"),
        (ROWS + "n.d.,n.d.\n1,2\n", "Line 7 has no numbers"),
        ("", "no rows of numbers"),
        ("a,b\n", "no rows of numbers"),
        (ROWS.encode("utf-16-le"), "byte-order mark"),
        (gzip.compress(ROWS.encode(), mtime=0)[:-9], "truncated"),
        ("time,signal\n1,2 V\n2,3 V\n", "line 2, column 2: '2 V' is not a number"),
        (",".join("1" * 2000), "1 to 2000, without names"),
        (",".join(f"v{k}" for k in range(2000)) + "\n" + ",".join("1" * 2000), "16 v15 and 1984 more"),
        (ROWS + "[Second run]\n" + ROWS, "title 'Second run'"),
        ("1,234\t5\n2,345\t6\n", "--decimal"),
        ("a,b,c\n1,2,3\n", "1 a, 2 b, 3 c"),
    ],
)
def test_errors_name_the_line_and_cause(varinv, text, message):
    error = varinv.get_input_error(None, varinv.write_file("t.csv", text), kernel="blur:1")
    assert "t.csv" in error and message in error


def test_commas_in_one_column(varinv):
    for text, options in [("1,5\n2,05\n", {}), ("d\n1,5\n2,050\n", {}), ("1,5\n205,0e-2\n", {"decimal": "comma"})]:
        assert varinv.solve(np.eye(2), varinv.write_file("d.txt", text), method="lsq", **options).mean == approx(
            [1.5, 2.05]
        )
    assert "--decimal" in varinv.get_input_error(np.eye(2), varinv.write_file("d.txt", "1,5\n2,25\n"))
    assert varinv.solve(
        varinv.write_file("H.csv", "1,1\n0,1\n1,2\n"), varinv.write_file("d.txt", "1,2,3\n"), method="lsq"
    ).mean == approx([-1, 2])


def test_blocks_and_names(varinv):
    text = "[First]\nx,y\n" + ROWS + "SECOND,table\n# Time,Signal\n1.5,2.25\n3,0.004\n"
    varinv.write_file("t.csv", text)
    assert len(read_table(varinv, None, "t.csv:first")) == 6
    assert read_table(varinv, None, "t.csv:2", columns="t=time").tolist() == NUMBERS
    assert read_table(varinv, None, "t.csv:SECOND", columns="t=2*Signal**2").tolist() == [[10.125, 1.5], [3.2e-5, 3]]
    assert "no block 'third'" in varinv.get_input_error(None, "t.csv:third", kernel="abel")
    assert "1 x, 2 y" in varinv.get_input_error(None, "t.csv:1", kernel="abel", columns="t=x,d=z")
    assert "comma" in varinv.get_input_error(None, "t.csv:1", kernel="abel", columns="t=x,d=(1,5*y)")


@pytest.mark.parametrize(
    ("name", "columns", "rows", "first"),
    [
        ("nmr/CPMG_bunter.txt", "t=X,d=Real", 23148, -48037),
        ("eis/exampleDataGamry.DTA:ZCURVE", "t=Freq,d=Zreal", 72, 825.8584),
        ("eis/exampleDataBioLogic.mpt", "t=freq/Hz,d=3", 43, 0.38998979),
        ("eis/1ZARC.csv", "t=Freq,d=Real", 81, 59.20397431908595),
        ("eis/PDAC_COM3_02109_Contact10_2065C_500C.txt", "t=3,d=4", 106, 1798.84),
        ("fish/Croaker2.csv", "t=age,d=tl", 318, 243),
        ("nist/Longley.dat:2", "t=x6,d=y", 16, 60323),
        ("skewt/ais.csv", "t=Ht,d=Fe", 202, 60),
    ],
)
def test_instrument_files(varinv, name, columns, rows, first):
    path = get_measurement_path(name.split(":")[0]).parent.parent / name
    varinv.solve(
        None,
        path,
        columns=columns,
        kernel="blur:1",
        grid="0:1:2",
        prior="identity",
        sigma=1,
        eta=1,
        noise="gaussian",
        out=".",
    )
    d = np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)["d"]
    assert (len(d), d[0]) == (rows, first)


@pytest.mark.parametrize("marker", ["", "NaN", "NA", '""', "#N/A"])
def test_a_missing_datum_is_a_deleted_row(varinv, marker):
    h, d = make_blur_problem()
    text = "\n".join(marker if i == 7 else str(value) for i, value in enumerate(d))
    result = varinv.solve(h, varinv.write_file("d.csv", text), prior="diff2", noise="gaussian")
    assert_same(result, varinv.solve(np.delete(h, 7, axis=0), np.delete(d, 7), prior="diff2", noise="gaussian"))
    assert result.missing == [8] and result.has_warning("row 8")


@pytest.mark.parametrize("sigma", [0, -1, "nan"])
def test_a_bad_sigma_is_named(varinv, sigma):
    error = varinv.get_input_error(
        np.eye(2), varinv.write_file("d.csv", f"d,s\n1.5,1\n2,{sigma}\n"), columns="d=d,sigma=s"
    )
    assert "d.csv: line 3" in error and "sigma" in error


def test_a_bad_matrix_is_named(varinv):
    assert "H.csv: line 2: column 1 is infinite" in varinv.get_input_error(
        varinv.write_file("H.csv", "1,2.5\nInf,4\n"), [1, 2]
    )
    assert "row 1: column 2 is missing" in varinv.get_input_error([[1, np.nan], [3, 4]], [1, 2])
    assert "transposed" in varinv.get_input_error(np.ones((2, 3)), [1, 2, 3])
    assert "'~1' is not a number" in varinv.get_input_error(np.ones((3, 1)), varinv.write_file("d.csv", "~1\n2\n3\n"))


@pytest.mark.parametrize("dtype", ["<f8", ">f8", "<f4", ">i2", "<i8", "u1", "<u4", "i1"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy(varinv, dtype, order):
    values = np.array([[1, 2, 3], [4, 5, 6 if "u" in dtype else -6]], dtype=dtype, order=order)
    assert read_table(varinv, values, "t").tolist() == values.tolist()


@pytest.mark.parametrize(
    ("array", "length", "message"),
    [
        (np.ones(3, "U2"), None, "type"),
        (np.ones((2, 2, 2)), None, "two dimensions"),
        (np.ones(0), None, "empty"),
        (np.zeros(2, "f8,i4"), None, "structured"),
        (np.ones(3), -1, "cut short"),
        (np.ones(3), 40, "header"),
        (np.ones(3), 7, "header"),
    ],
)
def test_bad_npy(varinv, array, length, message):
    saved = io.BytesIO()
    np.save(saved, array)
    assert message in varinv.get_input_error(np.eye(3), varinv.write_file("d.npy", saved.getvalue()[:length]))


def test_standard_input(varinv):
    assert varinv.solve(np.eye(3000)[:, :1], "-", method="lsq", process={"input": "2.5\n" * 3000}).mean == approx([2.5])

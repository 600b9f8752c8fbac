"""Data frames, masked arrays and tables as data."""

import datetime
import gc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import varinv

X = np.arange(1.0, 13)
Y = 2 * X + 0.1 * np.cos(5 * X)


def fit_line(data, **options):
    return varinv.fit("y ~ a*x", data, {"a": 1}, method="lsq", **options)


def compute_slope(rows):
    return pytest.approx([X[rows] @ Y[rows] / (X[rows] @ X[rows])])


@pytest.mark.parametrize(
    "make_frame",
    [dict, pd.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes(), pl.DataFrame, pl.LazyFrame, pa.table],
)
def test_unused_columns_of_any_type_and_nulls(make_frame):
    frame = make_frame(
        {
            "day": [datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in range(1, 13)],
            "duration": [datetime.timedelta(k) for k in range(12)],
            "record": [{"k": k} for k in range(12)],
            "flag": [True, None, False] * 4,
            "g": ["AA"] * 6 + ["nan"] * 5 + [None],
            "x": list(range(1, 13)),
            "y": [None, *Y[1:].tolist()],
        }
    )
    with pytest.warns(varinv.ResultWarning, match="missing"):
        first, second = fit_line(frame, by="g", where="g!=''")
    assert (first.mean, second.mean) == (compute_slope(slice(1, 6)), compute_slope(slice(6, 11)))


def test_pandas_categories_complex_numbers_and_duplicate_names():
    frame = pd.DataFrame({"bin": pd.cut(X, 2), "z": X * 1j, "x": X.astype(object), "y": Y})
    assert [result.mean for result in fit_line(frame, by="bin")] == [
        compute_slope(slice(6)),
        compute_slope(slice(6, 12)),
    ]
    with pytest.raises(varinv.InputError, match="distinct names"):
        fit_line(frame.set_axis(["x", "x", "u", "y"], axis=1))


def test_masks_are_kept():
    is_masked = X == 3
    corrupt = np.ma.array(np.where(is_masked, 1e6, Y), mask=is_masked)
    structured = np.ma.array(np.zeros(12, [("x", "f8"), ("y", "f8")]))
    structured["x"], structured["y"] = X, corrupt
    for data in ({"x": X, "y": corrupt}, structured):
        with pytest.warns(varinv.ResultWarning, match="row 3"):
            assert fit_line(data).mean == compute_slope(~is_masked)
    with pytest.raises(varinv.InputError, match="row 3: t is missing"):
        varinv.solve(d=Y, t=np.ma.array(X, mask=is_masked), kernel="decay")
    with pytest.raises(varinv.InputError, match="row 3 has no value for by"):
        fit_line({"x": X, "y": Y, "g": np.ma.array(["a"] * 12, mask=is_masked)}, by="g")


@pytest.mark.parametrize("load", [str, varinv.read, pd.read_csv])
def test_an_index_is_not_a_column_of_the_matrix(load):
    matrix = np.column_stack([X, np.cos(X), np.sin(X)])
    pd.DataFrame(matrix).to_csv("H.csv")
    pd.Series(Y).to_csv("d.csv")
    result = varinv.solve(load("H.csv"), load("d.csv"), method="lsq")
    assert result.mean == pytest.approx(np.linalg.lstsq(matrix, Y)[0])


def test_a_workbook_with_shared_strings():
    frame = pd.DataFrame({"g": ["a & b", "<c>"] * 6, "day": pd.date_range("2020-01-01", periods=12), "x": X, "y": Y})
    frame.to_excel("d.xlsx", engine="xlsxwriter")
    table = varinv.read("d.xlsx")
    assert (table.names, list(table["g"])) == (("", "g", "day", "x", "y"), list(frame["g"]))
    assert table["day"][0] == 43831 and table["y"] == pytest.approx(Y, rel=1e-15)


def test_read_reports_totals_and_mistyped_numbers():
    Path("d.csv").write_text("x,y\n1,2.50\n2,4.x\n3,6\nTotal,12\n")
    with pytest.warns(varinv.ResultWarning) as caught:
        table = varinv.read("d.csv")
    assert "line 5 was not read" in str(caught[0].message) and "line 3, column 2: '4.x'" in str(caught[1].message)
    assert list(table["y"]) == ["2.50", "4.x", "6"]
    with pytest.raises(varinv.InputError, match="row 2, column 2: '4.x' is not a number"):
        fit_line(table)


def test_a_view_outlives_the_table_that_was_read():
    np.savetxt("d.csv", np.column_stack([X, Y]), delimiter=",")
    column = varinv.read("d.csv")[:, 1]
    gc.collect()
    varinv.read("d.csv").fill(0)
    assert list(column) == list(Y)

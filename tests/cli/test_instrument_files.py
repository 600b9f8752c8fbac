"""Bruker BES3T files, header settings, and the layouts of instruments' exports. The files are simulated."""

import json

import numpy as np
import pytest

FAST = {"grid": "log:20:2000:12", "prior": "diff2", "noise": "gaussian", "no_nonneg": True}
T = 8.0 * np.arange(40)
SIGNAL = np.round(1000 * np.exp(-T / 100) + 3 * np.random.default_rng(0).standard_normal(40))


def read_fit_table(varinv, name, **options):
    process = varinv.run("solve", name, out="out", **options)
    assert process.returncode == 0, process.stderr
    return np.genfromtxt(varinv.directory / "out/fit.csv", delimiter=",", names=True), process.stdout


def write_bes3t(varinv, values, dtype, **fields):
    formats = {"i2": "S", "i4": "I", "f4": "F", "f8": "D"}
    fields = {
        "BSEQ": "BIG" if dtype[0] == ">" else "LIT",
        "IKKF": "CPLX" if np.iscomplexobj(values) else "REAL",
        "XTYP": "IDX",
        "IRFMT": formats[dtype[1:]],
        "XPTS": 40,
        "XMIN": 0,
        "XWID": T[-1],
        "XNAM": "'Time'",
        "XUNI": "'ns'",
    } | fields
    varinv.write_file("a.DSC", "#DESC\t1.2\n*\n" + "".join(f"{key}\t{value}\n" for key, value in fields.items()))
    varinv.write_file("a.DTA", values.view(float).astype(dtype).tobytes())


@pytest.mark.parametrize(("name", "dtype"), [("a.DSC", ">f8"), ("a.DTA", "<f4"), ("a.DSC", ">i2"), ("a.DTA", "<i4")])
def test_bes3t_gives_its_axis_and_values(varinv, name, dtype):
    write_bes3t(varinv, SIGNAL * 1j, dtype)
    table, summary = read_fit_table(varinv, name, kernel="decay", **FAST)
    np.testing.assert_allclose(table["t"], T)
    np.testing.assert_allclose(table["d"], SIGNAL, atol=1e-9)
    assert "t in ns" in summary
    inputs = json.loads((varinv.directory / "out/summary.json").read_text())["inputs"]
    assert {entry["path"] for entry in inputs} == {"a.DSC", "a.DTA"}


def test_bes3t_with_an_irregular_axis_and_two_traces(varinv):
    write_bes3t(varinv, np.array([SIGNAL, 2 * SIGNAL]), ">f8", XTYP="IGD", XFMT="D", YPTS=2)
    varinv.write_file("a.XGF", (T**1.01).astype(">f8").tobytes())
    table, _ = read_fit_table(varinv, "a.DSC", kernel="decay", each=True, **FAST)
    np.testing.assert_allclose(table["t"], np.tile(T**1.01, 2))
    np.testing.assert_allclose(table["d"], np.r_[SIGNAL, 2 * SIGNAL])


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"XPTS": 41}, "declares 328"), ({"IRFMT": "A"}, "IRFMT is 'A'"), ({"XTYP": "IGD"}, "a.XGF: No such file")],
)
def test_an_inconsistent_bes3t_descriptor_is_rejected(varinv, fields, message):
    write_bes3t(varinv, SIGNAL, ">f8", **fields)
    assert message in varinv.get_input_error(None, "a.DSC", kernel="decay")


def write_correlator_file(varinv, header):
    """Two channels and two unused ones, followed by a longer block of count rates."""
    lag = np.geomspace(0.01, 50, 30)
    channels = 0.8 * np.exp(-2 * 0.7 * lag) + 0.002 * np.random.default_rng(1).standard_normal((2, 30))
    rows = "".join(f"{t}\t{a}\t{b}\t0.0\t0.0\n" for t, a, b in zip(lag, *channels, strict=True))
    rates = "".join(f"{k}\t500.5\t501.5\t0.0\t0.0\n" for k in range(40))
    varinv.write_file("a.ASC", f'Correlator\n{header}\n\n"Correlation"\n{rows}\n"Count Rate"\n{rates}')
    return channels.mean(axis=0)


OPTICS = 'Refractive Index:\t1.332\nWavelength [nm] :\t632.8\nAngle [°] :\t90\nMode :\t"C"'


@pytest.mark.parametrize(
    "solvent",
    ["Temperature [K] :\t297.93\nViscosity [cp] :\t0.89476", "# temperature = 24,78 °C\n# Viscosity: 0.89476 mPa s"],
)
def test_header_settings_give_the_radius(varinv, solvent):
    """The decay rate is 0.7/ms, and these settings give R times the rate as 85.32 nm/ms."""
    mean = write_correlator_file(varinv, f"{solvent}\n{OPTICS}")
    table, summary = read_fit_table(varinv, "a.ASC", kernel="dls", grid="log:20:800:30", noise="gaussian")
    result = json.loads((varinv.directory / "out/summary.json").read_text())
    np.testing.assert_allclose(table["d"], mean)
    assert "Header   temperature 297.93 K, viscosity 0.89476 cP" in summary
    assert result["derived"]["z_average"]["mean"] == pytest.approx(85.32 / 0.7, rel=0.03)


def test_an_option_overrides_the_header(varinv):
    write_correlator_file(varinv, f"Temperature [Rankine] :\t536\nViscosity [cp] :\t0.89476\n{OPTICS}")
    assert "unit 'Rankine'; give --temperature" in varinv.get_input_error(None, "a.ASC", kernel="dls")
    result = varinv.run_json(
        "solve", "a.ASC", kernel="dls", grid="log:20:800:30", temperature=297.93, viscosity=1.78952
    )
    assert set(result["settings"]) == {"refractive-index", "wavelength", "angle"}
    assert result["derived"]["z_average"]["mean"] == pytest.approx(85.32 / 0.7 / 2, rel=0.03)


def test_a_modulus_column_identifies_complex_data(varinv):
    columns = np.column_stack([T, 0.6 * SIGNAL, 0.8 * SIGNAL, abs(SIGNAL)])
    table, _ = read_fit_table(varinv, varinv.write_data(columns), kernel="decay", **FAST)
    np.testing.assert_allclose(table["d"], SIGNAL, atol=1e-9)


def test_the_imaginary_part_is_found_among_similar_names(varinv):
    frequency = np.geomspace(1e-2, 1e3, 20)
    z = 1 + 2 / (1 + 2j * np.pi * frequency * 0.1)
    rows = zip(frequency, abs(z), (1 / z).imag, -z.imag, z.real, strict=True)
    text = "freq/Hz,|Z|/Ohm,Im(Y)/S,\N{MINUS SIGN}Im(Z)/Ohm,Re(Z)/Ohm\n" + "".join(
        f"{a},{b},{c},{d},{e}\n" for a, b, c, d, e in rows
    )
    table, _ = read_fit_table(
        varinv, varinv.write_file("z.csv", text), kernel="drt", grid="log:1e-3:10:9", method="lsq"
    )
    np.testing.assert_allclose(table["d"], np.r_[z.real, z.imag])
    report = (varinv.directory / "out/report.html").read_text()
    assert "r_pol (Ohm)" in report and "Z(f) = R" in report
    assert (varinv.directory / "out/figures/bode-phase.svg").exists()


@pytest.mark.parametrize("layout", ["header", "empty corner", "option", "rows", "spinsolve"])
def test_each_layout_of_two_axes_gives_the_same_data(varinv, layout):
    t, t2 = np.geomspace(1, 1000, 7), 10.0 * np.arange(1, 13)
    matrix = np.outer(100 * np.exp(-t / 200), np.exp(-t2 / 40)) + np.random.default_rng(2).normal(0, 0.1, (7, 12))
    header, rows, options = "", np.column_stack([t, matrix]), {}
    if layout == "option":
        options["t2"] = "10:120:12"
    elif layout == "rows":
        header, rows = "t,t2,signal", np.column_stack([np.repeat(t, 12), np.tile(t2, 7), matrix.ravel()])
    elif layout == "spinsolve":
        rows = (matrix + 0j).view(float)
        parameters = 'minTau = 1\nmaxTau = 1000\ntauSteps = 7\nlogspace = "yes"\nechoTime = 10000\nnrEchoes = 12\n'
        varinv.write_file("acqu.par", parameters)
    else:
        header = ",".join(["t" if layout == "header" else "", *map(str, t2)])
    np.savetxt(varinv.directory / "d.csv", rows, delimiter=",", header=header, comments="")
    options |= {"kernel": "t2t2", "grid": "log:50:800:9", "grid2": "log:10:160:9"}
    table, _ = read_fit_table(varinv, "d.csv", **options)
    np.testing.assert_allclose(table["t"], np.repeat(t, 12))
    np.testing.assert_allclose(table["d"], matrix.ravel(), atol=1e-9)
    solution = np.genfromtxt(varinv.directory / "out/solution.csv", delimiter=",", names=True)
    assert solution[np.argmax(solution["mean"])][["x", "x2"]].item() == pytest.approx((200, 40))
    assert (varinv.directory / "out/figures/contours.svg").exists()


def test_accounting_negatives_are_numbers(varinv):
    name = varinv.write_file("d.csv", 'y\n(1.5)\n2.5-\n"(1,200.25)"\n4-\n7\n')
    assert varinv.solve(np.eye(5), name, method="lsq").mean == pytest.approx([-1.5, -2.5, -1200.25, -4, 7])


@pytest.mark.parametrize("row", [",{},1\n", "{},1,\n"])
def test_an_empty_edge_column_of_h_gives_a_warning(varinv, row):
    matrix = varinv.write_file("H.csv", "".join(row.format(k + 0.5) for k in range(6)))
    result = varinv.solve(matrix, [1.0, 2.1, 2.9, 4.2, 5.0, 5.9], method="lsq")
    assert result.has_warning("H.csv: 1 empty column at the edge of the matrix was dropped, which leaves 2")

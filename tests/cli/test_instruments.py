"""Relaxation, impedance, complex data and row selection."""

import io
import re
import subprocess

import numpy as np
import pytest
from problems import (
    BUILD,
    ROOT,
    generate_portable_noise,
    get_measurement_path,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    skip_if_sanitized,
)
from pytest import approx
from reference import assert_same
from scipy import stats


def simulate_signal(t, kernel, peaks=((0.003, 1), (0.1, 2)), width=0.5):
    """Apply the kernel to a sum of log-normal peaks, each given as (position, area)."""
    log_x = np.linspace(-12, 5, 2000)
    density = sum(area * stats.norm.pdf(log_x, np.log(position), width) for position, area in peaks)
    return kernel(t[:, None], np.exp(log_x)) @ density * (log_x[1] - log_x[0])


def evaluate_decay_kernel(t, x):
    return np.exp(-t / x)


def test_decay_is_invariant_to_phase(varinv):
    t = np.linspace(2e-4, 1, 3000)
    noise = 0.003 * generate_portable_noise(6000)
    signal = simulate_signal(t, evaluate_decay_kernel) + noise[::2] + 1j * noise[1::2]
    baseline = varinv.solve(None, np.column_stack([t, signal.real]), kernel="decay")
    derived = baseline.derived
    assert (derived.area.mean, derived.log_mean.mean) == approx((3, 0.003 ** (1 / 3) * 0.1 ** (2 / 3)), rel=0.05)
    assert (
        derived.peak1_position.mean,
        derived.peak1_area.mean,
        derived.peak2_position.mean,
        derived.peak2_area.mean,
    ) == approx((0.003, 1, 0.1, 2), rel=0.1)
    assert "peak3_area" not in derived
    assert not baseline.warnings
    assert baseline.lower.min() == 0
    for phase in (0.4, 1.6, 3.3):
        rotated = signal * np.exp(1j * phase)
        result = varinv.solve(
            None, np.column_stack([t, rotated.real, rotated.imag]), kernel="decay", columns="t=1,d=2,imag=3"
        )
        assert result.mean == approx(baseline.mean, abs=0.05 * baseline.sd.max())
    # The reversed grid gives other draws, whose mean has a Monte Carlo error of 0.06 sds.
    rates = varinv.solve(None, np.column_stack([t, signal.real]), kernel="laplace")
    assert rates.mean[::-1] == approx(baseline.mean, abs=0.2 * baseline.sd.max())
    assert varinv.solve(None, "d.npy", kernel="decay", no_nonneg=True).lower.min() < 0


@pytest.mark.parametrize("inversion_factor", [1, 1.7, 2])
def test_recovery_infers_the_inversion_factor(varinv, inversion_factor):
    t = np.geomspace(1e-4, 3, 60)
    d = simulate_signal(
        t, lambda t, x: 1 - inversion_factor * evaluate_decay_kernel(t, x)
    ) + 0.003 * generate_portable_noise(60)
    derived = varinv.solve(None, np.column_stack([t, d]), kernel="recovery", grid="log:3e-4:1:50").derived
    assert (derived.c.mean, derived.area.mean) == approx((inversion_factor, 3), rel=0.01)
    assert derived.log_mean.mean == approx(0.003 ** (1 / 3) * 0.1 ** (2 / 3), rel=0.05)


def test_each_recovery_has_its_own_inversion_factor(varinv):
    t = np.geomspace(0.5, 3000, 50)
    inversion_factors = [1, 1.9]
    sets = (
        100
        - np.outer(40 * evaluate_decay_kernel(t, 1.5) + 60 * evaluate_decay_kernel(t, 150), inversion_factors)
        + 0.1 * generate_portable_noise(100).reshape(50, 2)
    )
    results = varinv.solve(None, np.column_stack([t, sets]), kernel="recovery", area="0:20", each=True)
    for result, inversion_factor in zip(results, inversion_factors, strict=True):
        derived = result.derived
        assert (derived.c.mean, derived["area(0:20)"].mean, derived.peak2_area.mean) == approx(
            (inversion_factor, 40, 60), rel=0.02
        )
        assert result.mean.sum() * np.log(result.x[1] / result.x[0]) == approx(100, rel=0.01)


def test_area_is_unbiased_on_the_default_grid(varinv):
    t = np.linspace(0.25, 500, 2000)
    d = 40 * evaluate_decay_kernel(t, 5) + 60 * evaluate_decay_kernel(t, 80) + 0.3 * generate_portable_noise(2000)
    result = varinv.solve(None, np.column_stack([t, d]), kernel="decay")
    assert result.derived.area.mean == approx(100, rel=0.012)
    assert result.derived.area.lower < 100 < result.derived.area.upper < 102
    results = varinv.solve(
        None, np.column_stack([t, d, d + 30 * evaluate_decay_kernel(t, 0.6)]), kernel="decay", each=True
    )
    assert results[1].derived.area.mean == approx(130, rel=0.05)


def test_mass_at_the_grid_boundary_gives_a_warning(varinv):
    t = np.linspace(1e-3, 1, 300)
    result = varinv.solve(
        None,
        np.column_stack([t, simulate_signal(t, evaluate_decay_kernel) + 0.003 * generate_portable_noise(300)]),
        kernel="decay",
        grid="log:1e-4:0.15:60",
        noise="gaussian",
    )
    assert result.has_warning("upper end, 0.15, so area, mean and log_mean")


def make_impedance_table(capacitance=np.inf):
    f = np.geomspace(1e-2, 1e5, 71)
    noise = generate_portable_noise(142)
    z = (
        5
        + 2e-6j * np.pi * f
        + 1 / (2j * np.pi * f) / capacitance
        + simulate_signal(f, lambda f, x: 1 / (1 + 2j * np.pi * f * x), ((1e-4, 10), (0.1, 20)), 1)
    )
    z *= 1 + 0.002 * (noise[::2] + 1j * noise[1::2])
    return np.column_stack([f, z.real, z.imag])


def test_drt_recovers_circuit_parameters(varinv):
    result = varinv.solve(None, make_impedance_table(), kernel="drt", out=".")
    derived = result.derived
    assert (derived.r_inf.mean, derived.r_pol.mean, 1e6 * derived.inductance.mean) == approx((5, 30, 1), rel=0.03)
    assert (1e4 * derived.peak1_position.mean, derived.peak2_area.mean) == approx((1, 20), rel=0.1)
    assert result.hyper.sigma.median == approx(0.002, rel=0.3)
    assert not result.warnings
    fit = np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)
    assert np.array_equal(fit["d"][fit["imaginary"] == 1], make_impedance_table()[:, 2])
    assert fit["row"].max() == 71
    blocking = varinv.solve(None, make_impedance_table(0.5), kernel="drt", extra="capacitance")
    assert blocking.derived.elastance.mean == approx(2, rel=0.03)


def test_invalid_impedance_data_are_rejected(varinv):
    assert "imag=-c3" in varinv.get_input_error(None, make_impedance_table() * [1, 1, -1], kernel="drt")
    assert "needs complex data" in varinv.get_input_error(None, make_impedance_table()[:, :2].copy(), kernel="drt")
    assert "imaginary part" in varinv.get_input_error(
        None, make_impedance_table(), kernel="abel", columns="t=1,d=2,imag=3"
    )


def test_complex_data_are_stacked(varinv):
    h = np.array([[1], [1j]])
    text = varinv.write_file("H.csv", "1\n0+1i\n")
    for matrix, d, options in [
        (h, np.array([1 + 2j, 3 + 4j]), {}),
        (h.astype("c8"), varinv.write_file("a.txt", "(1+2j)\n(3+40e-1j)\n"), {}),
        (text, varinv.write_file("b.csv", "re,im\n1,2\n3,4\n"), {"columns": "d=re,imag=im"}),
    ]:
        assert varinv.solve(matrix, d, method="lsq", **options).mean == approx([2.5])
    assert varinv.solve(np.ones((2, 1)), np.array([1 + 2j, 3 + 4j]), method="lsq").hyper.sigma.mean == approx(
        np.sqrt(22 / 3)
    )
    assert "complex" in varinv.get_input_error(np.eye(2), [1, 2], prior=np.eye(2) * 1j)
    assert "complex" in varinv.get_input_error(np.eye(2), np.array([1j, 2]), columns="d=2*c1")


def test_formula_kernel_matches_builtin_kernel(varinv):
    t = np.linspace(0, 1, 900)
    table = np.column_stack([t, make_blur_matrix(900, 40) @ make_bump(40) + 0.01 * generate_portable_noise(900)])
    options = {"grid": "0:1:80"}
    assert_same(
        varinv.solve(None, table, kernel="exp(-(t-x)**2/0.005)/sqrt(0.005*pi)", **options),
        varinv.solve(None, table, kernel="blur:0.05", **options),
    )
    assert "needs --grid" in varinv.get_input_error(None, table, kernel="t*x")
    assert "not finite at t = 0, x = 0" in varinv.get_input_error(None, table, kernel="t/x", **options)
    assert "not 'y'" in varinv.get_input_error(None, table, kernel="t*y", **options)


def make_interleaved_table():
    t = np.linspace(0, 1, 50)
    noise = 0.01 * generate_portable_noise(100)
    runs = {"warm": np.sin(3 * t) + noise[:50], "cold": t**2 + noise[50:]}
    runs["cold"][20] += 1
    lines = [f"{name},{t[i]},{runs[name][i]},{len(name) + k}\n" for i in range(50) for k, name in enumerate(runs)]
    return t, runs, "run,time,signal,number\n" + "".join(lines)


@pytest.mark.parametrize(
    "where", ["run=cold,time>0.1", "run != 'WARM', c2 > 0.1", "number=5,time>0.1", "number==5 && time>0.1"]
)
def test_where_preserves_row_numbers(varinv, where):
    t, runs, text = make_interleaved_table()
    options = {"kernel": "blur:0.05", "grid": "0:1:30"}
    result = varinv.solve(
        None, varinv.write_file("d.csv", text), columns="t=time,d=signal", where=where, out=".", **options
    )
    assert_same(result, varinv.solve(None, np.column_stack([t, runs["cold"]])[t > 0.1], **options))
    assert 42 in result.outliers
    assert np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)["row"][0] == 12
    assert "no row meets" in varinv.get_input_error(None, "d.csv", columns="t=2,d=3", where="run=hot", **options)


def test_by_gives_a_fit_for_each_group(varinv):
    t, runs, text = make_interleaved_table()
    options = {"kernel": "blur:0.05", "grid": "0:1:30"}
    results = varinv.solve(None, varinv.write_file("d.csv", text), columns="t=time,d=signal", by="run", **options)
    assert [result.set for result in results] == ["warm", "cold"]
    for result in results:
        assert_same(result, varinv.solve(None, np.column_stack([t, runs[result.set]]), **options))
    shared = varinv.solve(make_blur_matrix(50, 20), "d.csv", columns="d=signal", by="number")
    assert shared[0].set == "4"
    assert_same(shared[0], varinv.solve(make_blur_matrix(50, 20), runs["warm"]))


def test_where_selects_matrix_and_covariance_rows(varinv):
    h, d = make_blur_problem()
    covariance = 0.5 ** np.abs(np.subtract.outer(np.arange(60), np.arange(60)))
    is_retained = d < 0.8
    assert_same(
        varinv.solve(h, d, where="c1<0.8", correlation=covariance),
        varinv.solve(h[is_retained], d[is_retained], correlation=covariance[np.ix_(is_retained, is_retained)]),
    )


@skip_if_sanitized
@pytest.mark.parametrize(
    ("name", "warning"),
    [("exampleDataGamry.DTA", "one sign"), ("PDAC_COM3_02109_Contact10_2065C_500C.txt", "upper end")],
)
def test_unfinished_arc_gives_a_lower_limit_and_a_warning(varinv, name, warning):
    """The spectrum ends inside an arc, so it determines only that the total resistance exceeds every real part.

    No distribution fits the low frequencies of the Gamry file.
    """
    result = varinv.solve(None, get_measurement_path(f"eis/{name}"), kernel="drt", out=".")
    fit = np.genfromtxt(varinv.directory / "fit.csv", delimiter=",", names=True)
    assert result.derived.r_pol.lower > fit["d"][fit["imaginary"] == 0].max()
    assert result.derived.r_inf.lower >= 0
    assert result.lower.min() >= 0
    assert result.has_warning(warning)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "nmr/CPMG_bunter.txt",
            {"kernel": "decay", "columns": "t=1,d=3,imag=4", "grid": "log:0.1:10000:100", "nonneg": True},
            {"log_mean": (12.777, 0.05), "sigma": (91, 0.1)},
        ),
        (
            "nmr/sample_T2.dat",
            {"kernel": "decay", "columns": "t=1,d=2,imag=3", "grid": "log:1e-4:10:100", "noise": "gaussian"},
            {"area": (17.1, 0.1), "log_mean": (0.021, 0.1), "sigma": (0.08, 0.1)},
        ),
        ("nmr/CPMG_graphene.csv", {"kernel": "decay"}, {"sigma": (0.005, 0.1)}),
        # SciPy's nnls, with a free offset, gives 0.018 and 1.68 on this grid.
        (
            "nmr/IR_sandstone.csv",
            {"kernel": "recovery", "grid": "log:1e-4:10:60"},
            {"log_mean": (0.018, 0.2), "c": (1.68, 0.04)},
        ),
        ("eis/LIB_data.txt", {"kernel": "drt"}, {"r_inf": (0.108, 0.1), "sigma": (0.0005, 0.3)}),
        # The reference is for a non-negative distribution. By default a negative peak fits the inductive loop.
        pytest.param(
            "eis/exampleData.csv", {"kernel": "drt", "nonneg": True}, {"r_inf": (0.015, 0.1)}, marks=skip_if_sanitized
        ),
        (
            "eis/1ZARC.csv",
            {"kernel": "drt", "columns": "t=Freq,d=Real,imag=Imag"},
            {"r_pol": (50, 0.03), "r_inf": (10, 0.03)},
        ),
        ("eis/exampleDataBioLogic.mpt", {"kernel": "drt", "columns": "t=1,d=2,imag=-c3"}, {"r_pol": (48, 0.05)}),
    ],
)
def test_measured_data_give_reference_values(varinv, name, options, expected):
    result = varinv.solve(None, get_measurement_path(name.split(":")[0]).parent.parent / name, **options)
    summaries = result.derived | result.hyper
    for key, (value, tolerance) in expected.items():
        assert summaries[key].mean == approx(value, rel=tolerance)
    assert result.lower.min() >= 0
    assert "r_inf" not in summaries or summaries["r_inf"].lower >= 0


@pytest.mark.parametrize(
    "guide",
    ["nmr", "impedance", "scattering", "light-scattering", "deer", "nmr-2d", "lifetimes", "microscopy", "tomography"],
)
def test_guide_commands_reproduce_their_tables(tmp_path, guide):
    """Run each guide's shell blocks, and compare the printed values with its table."""
    text = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    script = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    stdout = subprocess.run(
        ["sh", "-ec", f'PATH="{BUILD}:$PATH"\n{script}'], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    rows = re.findall(r"^\| `([\w(:)]+)` \| ([-\d.e]+) \|", text, re.MULTILINE)
    assert len(rows) >= 2
    for name, truth in rows:
        line = next(line for line in io.StringIO(stdout) if line.split()[:1] == [name])
        assert float(line.split()[1]) == approx(float(truth), rel=0.1), name

"""Nuisance parameters, the variants that the evidence selects, moments and peaks, and the kernels that use them."""

import numpy as np
import pytest
from problems import generate_portable_noise, get_measurement_path, skip_if_sanitized
from pytest import approx
from scipy import special, stats

OPTICS = {"temperature": 297.93, "viscosity": 0.89476, "refractive_index": 1.332, "wavelength": 632.8, "angle": 90}


def solve_noisy(varinv, t, exact, noise_sd, **options):
    return varinv.solve(None, np.column_stack([t, exact + noise_sd * generate_portable_noise(len(t))]), **options)


def assert_covers(derived, max_relative_sd=0.1, **truths):
    """Each truth lies within 3.5 sds, and each sd is small enough for that to mean something."""
    for name, truth in truths.items():
        assert abs(derived[name].mean - truth) < 3.5 * derived[name].sd < 3.5 * max_relative_sd * abs(truth), name


@pytest.mark.parametrize(("baseline", "scale"), [(0, 1), (0.02, 1), (-0.01, 1e6)])
def test_evidence_selects_the_baseline_of_a_decay(varinv, baseline, scale):
    t = np.arange(1.0, 301)
    result = solve_noisy(varinv, t, scale * (np.exp(-t / 30) + baseline), 0.003 * scale, kernel="decay")
    assert_covers(result.derived, area=scale, log_mean=30)
    assert ("background" in result.derived) == (baseline != 0)
    if baseline:
        assert_covers(result.derived, background=baseline * scale)
        assert "background" not in varinv.solve(None, "d.npy", kernel="decay", extra="none", noise="gaussian").derived


def test_abel_infers_the_axis_and_the_background(varinv):
    t = np.arange(80.0)
    exact = 8 * np.sqrt(np.pi) * np.exp(-(((t - 41.3) / 8) ** 2)) + 2
    result = solve_noisy(varinv, t, exact, 0.05, kernel="abel", prior="diff2")
    assert_covers(result.derived, axis=41.3, background=2, area=4 * np.sqrt(np.pi))


@skip_if_sanitized
def test_abel_extends_the_grid_for_a_truncated_object(varinv):
    t = np.linspace(0, 1.5, 50)
    result = solve_noisy(varinv, t, np.sqrt(np.pi) * np.exp(-(t**2)), 0.001, kernel="abel")
    assert result.x[-1] > 2
    assert result.mean[:50] == approx(np.exp(-(result.x[:50] ** 2)), abs=0.03)


def test_recovery_restores_the_sign_of_magnitudes(varinv):
    t = np.geomspace(20, 6000, 16)
    signal = 1000 * (1 - 1.95 * np.exp(-t / 800)) + 5 * generate_portable_noise(16)
    result = varinv.solve(None, np.column_stack([t, np.abs(signal)]), kernel="recovery")
    assert_covers(result.derived, log_mean=800, c=1.95, area=1000)
    assert result.fitted == approx(np.abs(signal), abs=15)


def test_drt_lists_a_negative_peak(varinv):
    f = np.logspace(4, -2, 61)
    z = 0.05 + 0.2 / (1 + (2j * np.pi * f * 0.003) ** 0.9) - 0.04 / (1 + 2j * np.pi * f * 2)
    noise = generate_portable_noise(122)
    z += 0.002 * np.abs(z) * (noise[::2] + 1j * noise[1::2])
    derived = varinv.solve(None, np.column_stack([f, z.real, z.imag]), kernel="drt").derived
    areas = {name.removesuffix("_area"): derived[name].mean for name in derived if name.endswith("_area")}
    loop, arc = min(areas, key=areas.get), max(areas, key=areas.get)
    assert (areas[loop], derived[f"{loop}_position"].mean) == approx((-0.04, 2), rel=0.35)
    assert derived[f"{loop}_probability"].mean > 0.9
    position = derived[f"{arc}_position"].mean
    assert (areas[arc], position) == approx((0.2, 0.003), rel=0.25)
    assert derived[f"{arc}_frequency"].mean == approx(1 / (2 * np.pi * position), rel=0.05)
    assert derived[f"{arc}_capacitance"].mean == approx(position / areas[arc], rel=0.05)


def test_moments_peaks_and_formulas_of_a_known_density(varinv):
    x = np.linspace(0, 10, 81)
    density = stats.norm.pdf(x, 3.05, 0.5) + 3 * stats.norm.pdf(x, 7.05, 0.6)
    d = density + 1e-3 * generate_portable_noise(81)
    options = {"grid": "0:10:81", "nonneg": True}
    derived = varinv.solve(np.eye(81), d, derive="ratio=peak2_area/peak1_area,lost=peak3_area", **options).derived
    expected = {"area": 4, "mean": 6.05, "sd": np.sqrt(3 + 0.25 / 4 + 0.36 * 3 / 4), "mode": 7.05, "ratio": 3}
    expected |= {"median": stats.norm.ppf(1 / 3, 7.05, 0.6), "peak1_width": 0.5, "peak2_probability": 1}
    assert {name: derived[name].mean for name in expected} == approx(expected, rel=0.005)
    assert derived.lost.mean is None
    assert "height is not a derived quantity" in varinv.get_input_error(np.eye(81), d, derive="a=height", **options)


@pytest.mark.parametrize("options", [{}, {"prior": "diff2", "noise": "gaussian"}])
def test_dls_recovers_a_lognormal_distribution(varinv, options):
    t, log_radius = np.geomspace(2e-3, 100, 100), np.linspace(1, 7, 400)
    weights = stats.norm.pdf(log_radius, 4, 0.4) * (log_radius[1] - log_radius[0])
    exact = 1 + 0.7 * (np.exp(-np.outer(t, 85.32 / np.exp(log_radius))) @ weights) ** 2
    result = solve_noisy(
        varinv, 1e3 * t, exact, 1e-3, kernel="dls", t_unit="us", grid="log:8:400:40", **OPTICS, **options
    )
    assert_covers(result.derived, z_average=np.exp(4 - 0.08), beta=0.7, background=1, area=1)
    assert_covers(result.derived, 0.3, pdi=np.expm1(0.16))
    assert result.fitted == approx(exact, abs=1.5e-3)


def test_deer_recovers_its_nuisance_parameters_in_any_unit(varinv):
    t, distance = 0.02 * np.arange(150), np.linspace(2, 4.4, 200)
    lag = np.abs(t - 0.213)
    phase = 326.98 * lag[:, None] / distance**3
    kappa = np.sqrt(6 * phase / np.pi)
    sine, cosine = special.fresnel(kappa)
    weights = stats.norm.pdf(distance, 3.2, 0.2) * (distance[1] - distance[0])
    exact = 50 * (0.7 + 0.3 * (cosine * np.cos(phase) + sine * np.sin(phase)) / kappa @ weights) * np.exp(-0.15 * lag)
    result = solve_noisy(varinv, t, exact, 0.02, kernel="deer")
    assert_covers(result.derived, 0.02, mean=3.2, peak1_width=0.2, depth=0.3, zero_time=0.213, background_rate=0.15)
    assert result.fitted == approx(exact, abs=0.04)
    in_nanoseconds = solve_noisy(varinv, 1000 * t, exact, 0.02, kernel="deer")
    assert in_nanoseconds.mean == approx(result.mean, abs=0.3 * result.sd.max())


def test_irf_matches_an_exponentially_modified_gaussian(varinv):
    t = 0.05 * np.arange(300)
    exact = 1000 * 1.5 * stats.exponnorm.pdf(t, 1.5 / 0.15, 2.04, 0.15) + 20
    result = solve_noisy(varinv, t, exact, 3, kernel="decay", irf=7 * stats.norm.pdf(t, 2, 0.15))
    assert_covers(result.derived, area=1000, log_mean=1.5, shift=0.04, background=20)


def test_formula_parameter_matches_quadrature_over_fixed_kernels(varinv):
    t, x = np.linspace(0, 1, 60), np.linspace(0, 1, 30)
    exact = np.exp(-(((t[:, None] - x) / 0.07) ** 2)) @ generate_portable_noise(90)[60:] / 29
    options = {"grid": "0:1:30", "prior": "identity", "noise": "gaussian"}
    result = solve_noisy(varinv, t, exact, 2e-4, kernel="exp(-((t-x)/w)^2)", start="w=0.05", derive="v=2*w", **options)
    width = result.derived.w
    nodes = width.mean + width.sd * np.linspace(-4, 4, 13)
    fits = [varinv.solve(None, "d.npy", kernel=f"exp(-((t-x)/{node})^2)", **options) for node in nodes]
    weights = special.softmax([fit.log_evidence for fit in fits])
    mean = weights @ [fit.mean for fit in fits]
    sd = np.sqrt(weights @ [fit.sd**2 + (fit.mean - mean) ** 2 for fit in fits])
    assert width.mean == approx(weights @ nodes, abs=0.3 * width.sd)
    assert width.sd == approx(np.sqrt(weights @ (nodes - width.mean) ** 2), rel=0.35)
    assert (result.mean - mean) / sd == approx(0, abs=0.3)
    assert result.sd == approx(sd, rel=0.2)
    assert result.derived.v.mean == approx(2 * width.mean)
    assert_covers(result.derived, w=0.07)


def make_two_axis_table(kernel):
    """Two log-normal peaks: area 1 at (20, 8), and area 2 at (300, 60)."""
    t, t2 = np.geomspace(1, 3000, 16), np.arange(1.0, 201)
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    spread, weights = np.exp(0.25 * nodes), weights / weights.sum()
    exact = np.zeros((16, 200))
    for area, first, second in ((1, 20, 8), (2, 300, 60)):
        decay = np.exp(-t[:, None] / (first * spread)) @ weights
        rows = 1 - 1.8 * decay if kernel == "t1t2" else decay
        exact += area * np.outer(rows, np.exp(-t2[:, None] / (second * spread)) @ weights)
    return np.column_stack([t, exact + 0.01 * generate_portable_noise(3200).reshape(16, 200)]), exact


@pytest.mark.parametrize("kernel", ["t1t2", "t2t2", "dt2"])
def test_two_axis_kernels_recover_two_peaks(varinv, kernel):
    table, exact = make_two_axis_table(kernel)
    result = varinv.solve(None, table, kernel=kernel, t2="1:200:200", grid2="log:1:400:48", area="0:1e9x0:22", out=".")
    power, fast = (-1, "peak2") if kernel == "dt2" else (1, "peak1")
    truths = {"area": 3, "area(0:1e9x0:22)": 1, f"{fast}_position": 20.0**power, f"{fast}_position2": 8}
    assert_covers(
        result.derived, log_mean2=(8 * 60**2) ** (1 / 3), **truths, **({"c": 1.8} if kernel == "t1t2" else {})
    )
    assert "peak3_area" not in result.derived
    assert len(result.mean) == 64 * 48
    assert result.hyper.sigma.mean == approx(0.01, rel=0.05)
    assert result.fitted == approx(exact.ravel(), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "dls", "angle": 90}, "is not given"),
        ({"kernel": "dls", **OPTICS, "temperature": 25}, "kelvin"),
        ({"kernel": "decay", "angle": 90}, "are for --kernel dls"),
        ({"kernel": "laplace", "irf": np.ones(20)}, "--irf is for"),
        ({"kernel": "decay", "irf": np.zeros(20)}, "integral of --irf"),
        ({"kernel": "decay", "start": "a=1"}, "a kernel that is a formula"),
        ({"kernel": "decay", "grid2": "1:2:9"}, "--t2 and --grid2"),
        ({"kernel": "t*x", "grid": "0:1:9", "start": "a=1"}, "which the kernel does not use"),
        ({"kernel": "t*x^a", "grid": "0:1:9", "start": "a=1", "bounds": "a=2:1"}, "LOW below HIGH"),
        ({"kernel": "t*x^a", "grid": "0:1:9", "start": "a=1", "method": "lsq"}, "does not support --method"),
        ({"kernel": "deer", "t_unit": "ns"}, "check --t-unit"),
    ],
)
def test_invalid_kernel_options_are_rejected(varinv, options, message):
    t = np.arange(1.0, 21)
    assert message in varinv.get_input_error(None, np.column_stack([t, np.exp(-t / 5)]), **options)


def test_two_axis_kernel_rejects_what_it_does_not_support(varinv):
    table, _ = make_two_axis_table("t2t2")
    options = {"kernel": "t2t2", "t2": "1:200:200"}
    assert "a prior other than" in varinv.get_input_error(None, table, prior="diff2", **options)
    assert "A:BxC:D" in varinv.get_input_error(None, table, area="1:2", **options)
    table[3, 5] = np.nan
    assert "is missing" in varinv.get_input_error(None, table, **options)


@skip_if_sanitized
@pytest.mark.parametrize(
    ("name", "kernel", "expected"),
    [
        ("dls/080622_3_0033_0001.ASC", "dls", {"z_average": (121.9, 0.04)}),
        ("deer/deer_bi_36_50K.DSC", "deer", {"mode": (3.78, 0.03), "depth": (0.494, 0.1), "zero_time": (122, 0.1)}),
        ("saxs/lys_saxs.dat", "saxs", {"rg": (14.18, 0.02), "guinier_rg": (13.91, 0.005), "dmax": (40, 0.1)}),
    ],
)
def test_measurements_agree_with_other_programs(varinv, name, kernel, expected):
    derived = varinv.solve(None, get_measurement_path(name), kernel=kernel).derived
    for key, (value, tolerance) in expected.items():
        assert derived[key].median == approx(value, rel=tolerance), key

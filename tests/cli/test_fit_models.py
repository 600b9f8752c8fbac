"""Formulas and their derivatives, fixed and shared parameters, complex data, and the outputs of varinv fit."""

import numpy as np
import pytest
from problems import generate_portable_noise
from scipy import optimize, special, stats
from test_fit import DECAY_OPTIONS, NOISE, T, Y, run_fit, write_table

FUNCTIONS = {
    "voigt(t-u,0.4,u/3)": lambda t, u: special.voigt_profile(t - u, 0.4, u / 3),
    "voigt(t,u,0.3)": lambda t, u: special.voigt_profile(t, u, 0.3),
    "besselj(0,u*t)+bessely(1,u*t)": lambda t, u: special.j0(u * t) + special.y1(u * t),
    "besselj(0.5,u*t)+bessely(0.3,u*t)": lambda t, u: special.jv(0.5, u * t) + special.yv(0.3, u * t),
    "besseli(0.5,u*t)+besselk(0,u*t)+besseli(1,-u)": lambda t, u: (
        special.iv(0.5, u * t) + special.k0(u * t) - special.i1(u)
    ),
    "besselj(u,t)": lambda t, u: special.jv(u, t),
    "gamma(u*t)+gammaln(u+t)+digamma(u*t)": lambda t, u: (
        special.gamma(u * t) + special.gammaln(u + t) + special.psi(u * t)
    ),
    "fresnels(u*t)+2*fresnelc(u*t)": lambda t, u: np.dot([1, 2], special.fresnel(u * t)),
    "expi(u*t)+2*exp1(u*t)": lambda t, u: special.expi(u * t) + 2 * special.exp1(u * t),
    "exp(50*u*t)*exp1(50*u*t)": lambda t, u: np.exp(50 * u * t) * special.exp1(50 * u * t),
    "erf(u*t)+erfc(u-t)+erfcx(u*t)": lambda t, u: special.erf(u * t) + special.erfc(u - t) + special.erfcx(u * t),
    "asin(u*t/5)+2*acos(u/(t+2))+atan(u*t)+atan2(u,t*u+1)": lambda t, u: (
        np.arcsin(u * t / 5) + 2 * np.arccos(u / (t + 2)) + np.arctan(u * t) + np.arctan2(u, t * u + 1)
    ),
    "asinh(u*t)+acosh(u+t)+atanh(u*t/5)+sinh(u)*cosh(u*t)+tan(u*t/3)+coth(u*t)": lambda t, u: (
        np.arcsinh(u * t) + np.arccosh(u + t) + np.arctanh(u * t / 5) + np.sinh(u) * np.cosh(u * t)
    ) + np.tan(u * t / 3) + 1 / np.tanh(u * t),
    "log10(u+t)+log2(u+t)+log1p(u*t)+expm1(u*t)+ln(u)": lambda t, u: (
        np.log10(u + t) + np.log2(u + t) + np.log1p(u * t) + np.expm1(u * t) + np.log(u)
    ),
    "-t^2*u+2^-u**t-u/2/t": lambda t, u: -(t**2) * u + 2 ** -(u**t) - u / 2 / t,
    "(t-0.1)^u+sqrt(u*(t-0.1))": lambda t, u: (t - 0.1) ** u + np.sqrt(u * (t - 0.1)),
    "t>1&&t<=2||t==3 ? sqrt(u*(t-1)) : abs(u-t)": lambda t, u: np.where(
        (t > 1) & (t <= 2) | (t == 3), np.sqrt(u * np.abs(t - 1)), np.abs(u - t)
    ),
    "max(0,1-t,u*t-2)+min(u,t)+avg(u,t,1)+sum(u,t)+sign(t-1)": lambda t, u: (
        np.maximum(np.maximum(0, 1 - t), u * t - 2) + np.minimum(u, t) + (u + t + 1) / 3 + u + t + np.sign(t - 1)
    ),
    "real(tanh(sqrt(j*u*t))/(j*t)^(u/2))": lambda t, u: (np.tanh(np.sqrt(1j * u * t)) / (1j * t) ** (u / 2)).real,
    "imag(sin(u+j*t)*cos(t-j*u)+tan(u+j*t))": lambda t, u: (
        np.sin(u + 1j * t) * np.cos(t - 1j * u) + np.tan(u + 1j * t)
    ).imag,
    "abs(sinh(u+j*t))+arg(conj(cosh(t+j*u)))+imag(faddeeva(t+j*u))": lambda t, u: (
        np.abs(np.sinh(u + 1j * t)) - np.angle(np.cosh(t + 1j * u)) + special.wofz(t + 1j * u).imag
    ),
}  # fmt: skip


@pytest.mark.parametrize("formula", FUNCTIONS)
def test_values_and_derivatives_match_scipy(varinv, formula):
    """With a known sigma, the sd of u is sigma divided by the norm of the derivative."""
    function = FUNCTIONS[formula]
    slope = (function(T, 1.23 + 1e-6) - function(T, 1.23 - 1e-6)) / 2e-6
    result = run_fit(varinv, function(T, 1.23), model=f"y ~ {formula}", start="u=1.22", method="lsq", sigma=1e-3)
    assert result.mean[0] == pytest.approx(1.23, rel=1e-8)
    assert result.sd[0] == pytest.approx(1e-3 / np.linalg.norm(slope), rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "y ~ a*exp(-1,5*b*t)"}, "exp takes 1 argument, not 2"),
        ({"model": "y ~ a*b*t*1,5"}, "write decimals with a point"),
        ({"model": "y ~ a*b t"}, "expected an operator at 't'"),
        ({"model": "y ~ a*exp(j*b*t)"}, "the data are real"),
        ({"model": "y + j*t ~ a*exp(b*t)"}, "the data are complex"),
        ({"model": "y ~ a*erf(j*b*t)"}, "'erf' does not take a complex argument"),
        ({"fix": "c=1"}, "--fix names c, which the model does not use"),
        ({"fix": "a=1,b=1"}, "no unknowns"),
        ({"shared": "b"}, "several data sets"),
        ({"shared": "c", "by": "t>1"}, "--shared names c"),
    ],
)
def test_invalid_input_is_rejected(varinv, options, message):
    process = varinv.run("fit", write_table(varinv, t=T, y=Y), **{**DECAY_OPTIONS, **options})
    assert process.returncode == 2
    assert message in process.stderr


def test_deep_nesting(varinv):
    result = run_fit(varinv, model="y ~ " + "(" * 990 + "a" + ")" * 990, start="a=1", method="lsq")
    assert result.mean[0] == pytest.approx(Y.mean())


def test_columns_hide_constants(varinv):
    path = write_table(varinv, pi=T, j=T**2, y=2 * T + 3 * T**2 + 1e-6 * NOISE)
    assert varinv.run_json("fit", path, model="y ~ a*pi+b*j", start="a=0,b=0").mean == pytest.approx([2, 3], rel=1e-4)


@pytest.mark.parametrize("start", ["a=1", "b=0.5,a=1"])
def test_fixed_parameter_is_a_constant(varinv, start):
    result = run_fit(varinv, start=start, fix="b=0.9", bounds="b=0:", derive="area=a/b", method="lsq")
    basis = np.exp(-0.9 * T)
    assert result.names == ["a"]
    assert result.mean[0] == pytest.approx(basis @ Y / (basis @ basis))
    assert result.derived.area.mean == pytest.approx(result.mean[0] / 0.9)


@pytest.mark.parametrize("source", ["groups", "files"])
def test_shared_parameter_matches_a_joint_scipy_fit(varinv, source):
    group = np.arange(30) % 3
    y = (1 + group) * np.exp(-T) + 0.05 * NOISE
    expected, covariance = optimize.curve_fit(lambda t, *p: np.take(p, group) * np.exp(-p[3] * t), T, y, [1] * 4)
    options = {**DECAY_OPTIONS, "shared": "b", "derive": "area=a/b,life=1/b", "predict": "t=0", "method": "lsq"}
    if source == "groups":
        labels = ["A", "B", "C"]
        result = varinv.run_json("fit", write_table(varinv, t=T, y=y, g=np.take(labels, group)), by="g", **options)
    else:
        labels = ["A.csv", "B.csv", "C.csv"]
        texts = ["t,y\n" + "".join(f"{a},{b}\n" for a, b in zip(T[k::3], y[k::3], strict=True)) for k in range(3)]
        result = varinv.run_json("fit", *map(varinv.write_file, labels, texts), **options)
    assert result.names == [*(f"a[{label}]" for label in labels), "b"]
    assert result.mean == pytest.approx(expected, rel=1e-5)
    assert result.sd == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-4)
    assert np.array(result.parameter_correlation) == pytest.approx(
        covariance / np.outer(result.sd, result.sd), abs=1e-3
    )
    assert result.derived[f"area[{labels[1]}]"].mean == pytest.approx(expected[1] / expected[3], rel=1e-5)
    assert result.derived.life.mean == pytest.approx(1 / expected[3], rel=1e-5)
    assert result.prediction.mean == pytest.approx(expected[:3], rel=1e-5)


@pytest.mark.parametrize("options", [{"data": "re + j*im"}, {"data": "re", "columns": "imag=im"}])
def test_equivalent_circuit_matches_scipy(varinv, options):
    def compute_stacked_impedance(f, series, parallel, q, n):
        z = series + 1 / (1 / parallel + q * (2j * np.pi * f) ** n)
        return np.r_[z.real, z.imag]

    f = np.geomspace(0.1, 1e5, 40)
    truth = [10, 250, 2e-5, 0.85]
    z = compute_stacked_impedance(f, *truth) + generate_portable_noise(80)
    expected, covariance = optimize.curve_fit(compute_stacked_impedance, f, z, truth)
    result = varinv.run_json(
        "fit",
        write_table(varinv, f=f, re=z[:40], im=z[40:]),
        model=options["data"] + " ~ Rs + 1/(1/Rp + Q*(j*2*pi*f)^n)",
        columns=options.get("columns"),
        start="Rs=1,Rp=1,Q=1,n=1",
        predict="f=100",
    )
    assert np.all(np.abs(result.mean - expected) < 0.2 * result.sd)
    assert result.sd == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.1)
    assert result.prediction.mean == pytest.approx(compute_stacked_impedance(100.0, *expected), abs=0.1)


@pytest.mark.parametrize(("method", "tolerance"), [("lsq", 1e-6), ("refined", 0.06)])
def test_prediction_band_matches_the_regression_formula(varinv, method, tolerance):
    design, point = np.column_stack([T**0, T]), np.array([1, 5])
    coefficients, misfit = np.linalg.lstsq(design, Y, rcond=None)[:2]
    sd = np.sqrt(misfit[0] / 28 * (1 + point @ np.linalg.solve(design.T @ design, point)))
    band = run_fit(varinv, model="y ~ a+b*t", predict="t=5", method=method).prediction.observation
    assert (band.upper[0] - band.lower[0]) / 2 == pytest.approx(stats.t.ppf(0.975, 28) * sd, rel=tolerance)
    assert band.mean[0] == pytest.approx(point @ coefficients, abs=tolerance)


def test_prediction_band_follows_the_sigmas(varinv):
    sigmas = 0.1 * T
    path = write_table(varinv, t=T, y=2 * T + sigmas * NOISE, s=sigmas)
    options = {"model": "y ~ a*t", "start": "a=1", "columns": "sigma=s", "trust_sigma": True, "noise": "gaussian"}
    prediction = varinv.run_json("fit", path, predict="t=0.1:3:2", **options).prediction
    assert prediction.observation.sd == pytest.approx(np.hypot([0.01, 0.3], prediction.sd), rel=0.05)

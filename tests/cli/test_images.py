"""Convolutions and other large problems, against dense matrices built with SciPy."""

import functools
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image
from problems import BUILD, compute_relative_error, skip_if_sanitized
from reference import assert_moments, assert_same, solve_conditional
from scipy import ndimage

SCIPY_MODES = {"reflect": "reflect", "periodic": "wrap", "zero": "constant"}


def make_gaussian_psf(width, axes=2):
    profile = np.exp(-((np.arange(-int(3 * width), int(3 * width) + 1) / width) ** 2) / 2)
    psf = profile if axes == 1 else np.multiply.outer(make_gaussian_psf(width, axes - 1), profile)
    return psf / psf.sum()


def make_scene(shape, seed=0):
    """Return a smooth random field with a step discontinuity along its zero contour."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), shape[-1] / 20, mode="wrap")
    return 0.4 + 0.1 * field / field.std() + 0.2 * (field > 0)


def convolve_with_noise(x, psf, boundary="reflect", noise=0.01, seed=1):
    return ndimage.convolve(x, psf, mode=SCIPY_MODES[boundary]) + noise * np.random.default_rng(seed).standard_normal(
        x.shape
    )


def make_convolution_matrix(psf, shape, boundary):
    unit_images = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.column_stack([convolve_with_noise(image, psf, boundary, 0).ravel() for image in unit_images])


def format_shape(shape):
    return "x".join(map(str, shape)) if len(shape) > 1 else None


@pytest.mark.parametrize("boundary", SCIPY_MODES)
@pytest.mark.parametrize("kind", ["symmetric", "asymmetric", "even", "separable"])
@pytest.mark.parametrize(
    "shape", [(61,), (9, 8), (4, 5, 3), (3, 37), pytest.param((2, 2, 32), marks=skip_if_sanitized)]
)
def test_convolution_matches_scipy(varinv, shape, kind, boundary):
    rng = np.random.default_rng(2)
    psf = (
        make_gaussian_psf(0.6, len(shape)) if kind == "symmetric" else rng.random((3 + (kind == "even"),) * len(shape))
    )
    if kind == "separable":
        psf = functools.reduce(np.multiply.outer, [rng.random(6 - axis) for axis in range(len(shape))])
    h = make_convolution_matrix(psf, shape, boundary)
    d = rng.standard_normal(shape)
    x, root, _, _ = solve_conditional(h, d.ravel(), np.eye(d.size), 0.3)
    for engine in ("dense", "sparse", "krylov"):
        options = {"boundary": boundary, "prior": "identity", "sigma": 1, "eta": 0.3, "noise": "gaussian"}
        result = varinv.solve(None, d, psf=psf, engine=engine, **options)
        assert_moments(result.mean, result.sd, (x, np.linalg.norm(root, axis=1)))


@pytest.mark.parametrize("prior", ["identity", "diff1", "diff2"])
@pytest.mark.parametrize("boundary", ["reflect", "periodic"])
@pytest.mark.parametrize("shape", [(201,), (17, 20), (6, 7, 8)])
def test_fourier_engine_matches_dense(varinv, shape, boundary, prior):
    psf = make_gaussian_psf(1.5 if len(shape) == 1 else 0.9, len(shape))
    psf = psf * np.linspace(0.5, 1.5, len(psf)) if boundary == "periodic" else psf
    d = convolve_with_noise(make_scene(shape), psf, boundary, 0.03)
    options = {"prior": prior, "noise": "gaussian"}
    fourier = varinv.solve(None, d, psf=psf, boundary=boundary, engine="fourier", **options)
    h = make_convolution_matrix(psf, shape, boundary)
    dense = varinv.solve(h, d.ravel(), shape=format_shape(shape), ends=boundary, engine="dense", **options)
    assert (fourier.engine, fourier.sd_error) == ("fourier", 0)
    assert_same(fourier, dense, 0.01)
    assert_moments(fourier.fitted, fourier.fitted_sd, (dense.fitted, dense.fitted_sd))
    assert fourier.log_evidence == pytest.approx(dense.log_evidence, abs=0.02)
    assert fourier.hyper.eta.upper == pytest.approx(dense.hyper.eta.upper, rel=0.02)


@pytest.mark.parametrize("boundary", ["reflect", "zero"])
def test_sd_error_matches_the_monte_carlo_error(varinv, boundary):
    psf = make_gaussian_psf(1)
    rng = np.random.default_rng(3)
    d = convolve_with_noise(make_scene((40, 40)), psf, boundary)
    mask = rng.random((40, 40)) < 0.2
    options = {"psf": psf, "boundary": boundary, "mask": mask.astype(float), "noise": "gaussian", "prior": "diff1"}
    sampled, exact = (varinv.solve(None, d, engine=engine, **options) for engine in ("auto", "sparse"))
    assert (sampled.engine, exact.sd_error, len(sampled.missing)) == ("krylov", 0, mask.sum())
    assert np.max(np.abs(sampled.mean - exact.mean) / exact.sd) < 0.1
    assert np.sqrt(np.mean((sampled.sd / exact.sd - 1) ** 2)) == pytest.approx(sampled.sd_error, rel=0.3)
    assert any("Monte Carlo error" in reason for reason in sampled.reasons)
    assert varinv.solve(None, d, draws=20, **options).sd_error > 2 * sampled.sd_error


@skip_if_sanitized
def test_salt_and_pepper_noise_is_detected(varinv):
    x = make_scene((256, 256))
    psf = make_gaussian_psf(2)
    rng = np.random.default_rng(4)
    d = convolve_with_noise(x, psf)
    is_outlier = rng.random(x.shape) < 0.05
    options = {"psf": psf, "prior": "diff1", "boundary": "reflect"}
    clean = varinv.solve(None, d, **options)
    corrupted = varinv.solve(None, np.where(is_outlier, rng.integers(0, 2, x.shape), d), **options)
    assert (clean.engine, clean.noise, corrupted.noise) == ("fourier", "gaussian", "t")
    assert compute_relative_error(corrupted.mean, x.ravel()) < 1.2 * compute_relative_error(clean.mean, x.ravel())
    assert np.mean(np.isin(np.flatnonzero(is_outlier) + 1, corrupted.outliers)) > 0.99
    assert np.mean((corrupted.lower < x.ravel()) & (x.ravel() < corrupted.upper)) > 0.93


@pytest.mark.parametrize("engine", ["sparse", pytest.param("krylov", marks=skip_if_sanitized)])
def test_tv_prior_with_bounds_or_skewed_noise(varinv, engine):
    x = np.zeros((32, 32))
    psf = make_gaussian_psf(1)
    x[8:20, 10:26] = 1
    noise = 0.02 * np.random.default_rng(5).exponential(size=x.shape)
    d = convolve_with_noise(x, psf, noise=0.003) + noise
    baseline = varinv.solve(None, d, psf=psf, engine=engine, noise="gaussian")
    skewed = varinv.solve(None, d, psf=psf, engine=engine, prior="tv", noise="skew-t")
    bounded = varinv.solve(None, d, psf=psf, engine=engine, prior="tv", nonneg=True)
    assert skewed.hyper.alpha.median > 1
    assert min(bounded.lower) >= 0 > min(skewed.lower)
    assert max(
        compute_relative_error(result.mean, x.ravel()) for result in (skewed, bounded)
    ) < 0.7 * compute_relative_error(baseline.mean, x.ravel())


@pytest.mark.parametrize("options", [{}, {"boundary": "zero"}, {"noise": "t"}])
def test_scale_invariance(varinv, options):
    psf = make_gaussian_psf(1.5)
    d = convolve_with_noise(make_scene((40, 48)), psf)
    baseline = varinv.solve(None, d, psf=psf, **options)
    scaled = varinv.solve(None, 1e9 * d, psf=1e-3 * psf, **options)
    assert_moments(scaled.mean / 1e12, scaled.sd / 1e12, (baseline.mean, baseline.sd), 0.02)


def test_zero_image_gives_a_zero_solution(varinv):
    result = varinv.solve(None, np.zeros((30, 30)), psf=make_gaussian_psf(1), nonneg=True, noise="t")
    assert result.has_warning("all zero")
    assert max(result.upper) < 1e-20


def test_png_input_matches_array_input(varinv):
    psf = make_gaussian_psf(1.5)
    pixels = np.round(200 * convolve_with_noise(make_scene((40, 56)), psf)).astype(np.uint8)
    Image.fromarray(pixels).save(varinv.directory / "photo.png")
    result = varinv.solve(None, "photo.png", psf=psf, out="out")
    assert_same(result, varinv.solve(None, pixels.astype(float), psf=psf))
    assert np.array_equal(np.load(varinv.directory / "out" / "mean.npy"), result.mean.reshape(40, 56))
    assert "a convolution, with open boundaries" in (varinv.directory / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"psf": np.ones((3, 3, 3))}, "the psf has 3 dimensions"),
        ({"psf": np.zeros((3, 3))}, "all zeros"),
        ({"psf": np.array([[1.0, 0, -1], [0, 0, 0]]), "boundary": "periodic"}, "sums to zero"),
        ({"mask": np.zeros((80, 79))}, "--mask"),
        ({"mask": np.ones((80, 80))}, "missing"),
        ({"method": "mcmc"}, "do not take sampling by chains"),
        ({"correlation": "ar1"}, "do not take correlated noise"),
        ({"engine": "fourier", "boundary": "zero"}, "needs periodic boundaries"),
        ({"engine": "fourier", "nonneg": True}, "without bounds"),
    ],
)
def test_invalid_options_are_rejected(varinv, options, message):
    assert message in varinv.get_input_error(None, make_scene((80, 80)), **{"psf": make_gaussian_psf(1)} | options)


@pytest.mark.parametrize(("name", "role", "file"), [("deblur", "psf", "psf.csv"), ("tomography", "matrix", "H.mtx")])
@skip_if_sanitized
def test_exported_demo_reproduces_its_result(varinv, name, role, file):
    demo = varinv.run_json("demo", name, export="files")
    assert demo.error < 0.1
    assert np.mean((demo.lower < demo.truth) & (demo.truth < demo.upper)) > 0.9
    assert_same(varinv.run_json("solve", "files/d.csv", shape="128x128", **{role: f"files/{file}"}), demo, 0.01)


@skip_if_sanitized
def test_sigint_leaves_no_output_files(varinv):
    psf = make_gaussian_psf(1)
    arguments = [
        "solve",
        varinv.write_data(convolve_with_noise(make_scene((700, 700)), psf)),
        *varinv.format_options({"psf": psf, "out": "out"}),
    ]
    with subprocess.Popen([BUILD / "varinv", *arguments], cwd=varinv.directory, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not list(varinv.directory.glob("out/.*.part")):
            pass
        process.send_signal(signal.SIGINT)
    assert process.returncode != 0
    assert not list((varinv.directory / "out").iterdir())

"""The image solver, against the truth, NumPy and the exact engines."""

import io
import os

import numpy as np
import pytest
from PIL import Image
from problems import compute_relative_error
from scipy import ndimage, signal, sparse
from test_images import make_convolution_matrix, make_gaussian_psf

PSF = make_gaussian_psf(1.5)
MARGIN = 8


def make_disks(shape, seed=0):
    """Return overlapping disks with values from 0.2 to 1, and a margin around `shape`."""
    rng = np.random.default_rng(seed)
    scene = np.full(np.add(shape, 2 * MARGIN), 0.2)
    indices = np.moveaxis(np.indices(scene.shape), 0, -1)
    for _ in range(12):
        distance = np.linalg.norm(indices - rng.uniform(0, scene.shape), axis=-1)
        scene[distance < rng.uniform(0.08, 0.2) * max(shape)] = rng.uniform(0.2, 1)
    return ndimage.gaussian_filter(scene, 0.5)


def crop(array):
    return array[(np.s_[MARGIN:-MARGIN],) * array.ndim]


def blur_and_crop(scene, psf=PSF):
    return crop(signal.fftconvolve(scene, psf, "same"))


def add_noise(image, sd=0.01):
    return image + sd * np.random.default_rng(1).standard_normal(image.shape)


def compute_coverage(result, truth):
    return np.mean((result.lower <= truth.ravel()) & (truth.ravel() <= result.upper))


def compute_error_ratio(result, data, truth):
    return compute_relative_error(result.mean, truth.ravel()) / compute_relative_error(data.ravel(), truth.ravel())


SCENE = make_disks((64, 72))
TRUTH, EXACT = crop(SCENE), blur_and_crop(SCENE)


@pytest.mark.parametrize("shape", [(600,), (64, 72), (12, 24, 20)])
def test_cropped_scene_is_restored(varinv, shape):
    scene, psf = make_disks(shape), make_gaussian_psf(1.5, len(shape))
    d = add_noise(blur_and_crop(scene, psf), 0.005)
    result = varinv.solve(None, d, psf=psf, prior="edges" if len(shape) == 1 else None)
    assert (result.engine, result.prior, result.noise) == ("vamp", "edges", "gaussian")
    assert result.hyper.sigma.mean == pytest.approx(0.005, rel=0.1)
    assert compute_error_ratio(result, d, crop(scene)) < 0.75
    assert compute_coverage(result, crop(scene)) > 0.88


def test_extend_beats_reflect_under_motion_blur(varinv):
    psf = np.eye(9) / 9
    d = add_noise(blur_and_crop(SCENE, psf), 0.003)
    extended, reflected = (varinv.solve(None, d, psf=psf, boundary=name) for name in ("extend", "reflect"))
    assert compute_error_ratio(extended, d, TRUTH) < min(0.4, 0.6 * compute_error_ratio(reflected, d, TRUTH))


def test_short_signal_extends_by_extra_columns(varinv):
    x, psf = np.sin(np.arange(136) / 9), make_gaussian_psf(2.6, 1)
    d = add_noise(blur_and_crop(x, psf), 0.002)
    extended, reflected = (varinv.solve(None, d, psf=psf, boundary=name) for name in (None, "reflect"))
    assert extended.prior == "adaptive"
    assert compute_relative_error(extended.mean, crop(x)) < 0.5 * compute_relative_error(reflected.mean, crop(x))


def test_gaussian_prior_matches_a_dense_solve(varinv):
    """A periodic problem with a mask; --channel-axis requests the image solver for it."""
    shape, psf = (15, 18), np.random.default_rng(0).random((3, 4)) / 6
    h = make_convolution_matrix(psf, shape, "periodic")
    d = add_noise(h @ TRUTH[:15, :18].ravel(), 0.05)
    d[::7] = np.nan
    identity = np.eye(d.size).reshape(-1, *shape)
    differences = np.hstack([(np.roll(identity, 1, axis) - identity).reshape(d.size, -1) for axis in (1, 2)])
    observed = h[~np.isnan(d)]
    covariance = np.linalg.inv(observed.T @ observed / 0.05**2 + 100 * differences @ differences.T)
    mean, sd = covariance @ observed.T @ d[~np.isnan(d)] / 0.05**2, np.sqrt(np.diag(covariance))
    options = {"psf": psf, "boundary": "periodic", "prior": "diff1", "sigma": 0.05, "lambda_": 100, "channel_axis": 0}
    local = varinv.solve(None, d.reshape(1, *shape), area="1:40", **options)
    sampled = varinv.solve(None, d.reshape(1, *shape), draws=400, **options)
    assert np.max(np.abs(local.mean - mean) / sd) < 0.1
    assert local.sd == pytest.approx(sd, rel=0.1)
    assert np.std(sampled.sd / sd) == pytest.approx(sampled.sd_error, rel=0.25)
    assert np.mean(sampled.sd / sd) == pytest.approx(1, abs=0.02)
    assert local.derived["area(1:40)"].sd == pytest.approx(np.sqrt(covariance[:40, :40].sum()), rel=0.03)


@pytest.mark.parametrize(("peak", "gain"), [(1, 1), (100, 1), (300, 2.5)])
def test_counts_are_detected(varinv, peak, gain):
    d = gain * np.random.default_rng(2).poisson(peak * EXACT)
    result = varinv.solve(None, d.astype(float), psf=PSF)
    assert (result.noise, result.prior in ("edges", "diff2")) == ("poisson", True)
    assert (result.hyper.gain.mean if gain > 1 else "gain" not in result.hyper) == pytest.approx(gain, rel=0.2)
    assert result.mean.sum() == pytest.approx(d.sum(), rel=0.01)
    assert compute_error_ratio(result, d, gain * peak * TRUTH) < 0.7


def test_impulses_are_left_out(varinv):
    rng = np.random.default_rng(3)
    d, is_outlier = add_noise(EXACT), rng.random(EXACT.shape) < 0.05
    clean = varinv.solve(None, d, psf=PSF)
    corrupted = varinv.solve(None, np.where(is_outlier, 1.2 * rng.integers(0, 2, d.shape), d), psf=PSF)
    assert (clean["outliers"], clean["warnings"]) == ([], [])
    assert compute_error_ratio(corrupted, d, TRUTH) < 1.15 * compute_error_ratio(clean, d, TRUTH)
    assert np.mean(np.isin(np.flatnonzero(is_outlier) + 1, corrupted["outliers"])) > 0.98


def test_correlated_noise_gets_a_spectrum(varinv):
    noise = ndimage.gaussian_filter(np.random.default_rng(4).standard_normal(EXACT.shape), 0.8)
    d = EXACT + 0.01 * noise / noise.std()
    automatic, requested = (varinv.solve(None, d, psf=PSF, correlation=name) for name in (None, "stationary"))
    assert (automatic.correlation, requested.correlation) == ("stationary", "stationary")
    assert (automatic.has_warning("correlated noise"), requested.has_warning("psf")) == (True, False)
    assert compute_error_ratio(automatic, d, TRUTH) < 0.7


def test_wrong_psf_gives_a_warning(varinv):
    result = varinv.solve(None, add_noise(blur_and_crop(SCENE, np.eye(9) / 9), 0.002), psf=np.eye(9)[::-1] / 9)
    assert result.has_warning("psf is")


def test_star_field_gets_the_spikes_prior(varinv):
    rng = np.random.default_rng(5)
    scene = np.full(SCENE.shape, 20.0)
    scene[rng.integers(0, 80, 25), rng.integers(0, 88, 25)] += rng.uniform(500, 5000, 25)
    d = rng.poisson(blur_and_crop(scene)).astype(float)
    result = varinv.solve(None, d, psf=PSF)
    assert result.prior == "spikes"
    assert result.hyper.sky_level.mean == pytest.approx(20, rel=0.03)
    assert compute_error_ratio(result, d, crop(scene)) < 0.4


def test_smooth_scene_gets_a_smoother_prior(varinv):
    scene = ndimage.gaussian_filter(np.random.default_rng(6).standard_normal(SCENE.shape), 4)
    d = add_noise(blur_and_crop(scene))
    automatic, tv = (varinv.solve(None, d, psf=PSF, prior=name) for name in ("auto", "tv"))
    assert compute_error_ratio(automatic, d, crop(scene)) < 0.7 * compute_error_ratio(tv, d, crop(scene))


def test_bounds_and_a_hole(varinv):
    mask = np.zeros(TRUTH.shape)
    mask[20:36, 30:46] = 1
    result = varinv.solve(None, add_noise(EXACT), psf=PSF, mask=mask, lower=0.19, upper=1)
    sd = result.sd.reshape(mask.shape)
    assert (result.lower.min(), result.upper.max()) == (0.19, 1)
    assert sd[24:32, 34:42].min() > 2 * np.median(sd)
    assert compute_coverage(result, TRUTH) > 0.9


def test_result_is_independent_of_units_and_threads(varinv):
    d = add_noise(blur_and_crop(make_disks((230, 230))))
    outputs = []
    for thread_count, scale in ((1, 1), (3, 1), (1, 2.0**40)):
        process = {"env": os.environ | {"OMP_NUM_THREADS": str(thread_count)}}
        outputs.append(varinv.solve(None, scale * d, psf=PSF, process=process).mean / scale)
    assert np.array_equal(outputs[0], outputs[1])
    assert outputs[2] == pytest.approx(outputs[0], abs=1e-6)


def test_raw_psf_in_fft_order_is_recognised(varinv):
    d, counts = add_noise(EXACT), np.round(60000 * np.pad(PSF, ((3, 2), (4, 4))) / PSF.max())
    expected = varinv.solve(None, d, psf=counts / counts.sum())
    actual = varinv.solve(None, d, psf=np.fft.ifftshift(counts).astype("u2"))
    assert actual.mean == pytest.approx(expected.mean, abs=1e-4)
    assert (actual.has_warning("FFT order"), actual.has_warning("divided by its sum")) == (True, True)
    unscaled = varinv.solve(None, d, psf=counts.astype("u2"), normalise_psf="false")
    assert unscaled.mean * counts.sum() == pytest.approx(expected.mean, abs=1e-4)
    causal = np.exp(-np.arange(12.0) / 2)
    assert not varinv.solve(None, d[0], psf=causal).has_warning("FFT order")


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_channels_are_solved_separately(varinv, file_format):
    pixels = np.stack([add_noise(200 * EXACT, 2), add_noise(100 * EXACT[::-1], 4), add_noise(150 * EXACT, 1)], -1)
    pixels, buffer = pixels.round().astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format)
    result = varinv.solve(None, varinv.write_file("photo", buffer.getvalue()), psf=PSF, channel_axis=-1, out="out")
    green = varinv.solve(None, pixels[..., 1].astype(float), psf=PSF)
    assert np.array_equal(result.mean[1::3], green.mean)
    assert np.array_equal(result.sd[1::3], green.sd)
    assert result.hyper["sigma(2)"].mean == green.hyper.sigma.mean
    saved = varinv.solve(None, "out/mean.tif:2", psf=np.ones((1, 1)), prior="identity", boundary="periodic", eta=1e-9)
    assert saved.mean == pytest.approx(green.mean, rel=1e-5)


def test_no_error_bars_and_tiff_output(varinv):
    result = varinv.solve(None, add_noise(EXACT), psf=PSF, no_error_bars=True, out="out")
    assert set(result["sd"] + result["lower"]) == {None}
    assert np.array_equal(Image.open(varinv.directory / "out/mean.tif"), result.mean.reshape(TRUTH.shape).astype("f4"))
    assert not (varinv.directory / "out/sd.tif").exists()
    assert "nan" not in (varinv.directory / "out/report.html").read_text().split("base64")[0].lower().split()


def test_edges_prior_takes_a_dense_matrix(varinv):
    truth = TRUTH[:32:2, :32:2].ravel()
    h = sparse.random(160, truth.size, 0.2, random_state=7).toarray()
    d = add_noise(h @ truth)
    edges, smooth = (varinv.solve(h, d, shape="16x16", prior=name) for name in ("edges", "diff1"))
    assert compute_relative_error(edges.mean, truth) < 0.8 * compute_relative_error(smooth.mean, truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "edges", "method": "vb"}, "--prior edges does not go with a --method"),
        ({"boundary": "extend", "noise": "skew-t"}, "--boundary extend does not go with t or skewed noise"),
        ({"correlation": "stationary", "boundary": "zero"}, "extended or periodic boundary"),
        ({"channel_axis": 2}, "the data's axes are 0 to 1"),
        ({"noise": "poisson"}, "whole numbers"),
    ],
)
def test_unsupported_options_are_rejected(varinv, options, message):
    assert message in varinv.get_input_error(None, EXACT, psf=PSF, **options)

"""Sparse matrices, linear operators and images."""

import numpy as np
import pylops
import pytest
import varinv
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

SIZE = 700
TAPS = np.exp(-((np.arange(-8, 9) / 3) ** 2) / 2)
H = sparse.diags(TAPS, range(-8, 9), (SIZE, SIZE)).tocsc()
D = H @ np.sin(np.arange(SIZE) / 25) + 0.1 * np.random.default_rng(0).standard_normal(SIZE)
DIFFERENCES = sparse.diags([-1.0, 1.0], [0, 1], (SIZE - 1, SIZE))


@pytest.fixture(scope="module")
def dense():
    return varinv.solve(H.toarray(), D, prior="diff1", noise="gaussian")


def assert_near(result, dense):
    assert np.max(np.abs(result.mean - dense.mean) / dense.sd) < 0.1
    assert np.max(np.abs(result.sd / dense.sd - 1)) < (0.1 if result.sd_error else 0.01)


@pytest.mark.parametrize(
    ("matrix", "prior", "engine"),
    [
        (H, "diff1", "sparse"),
        (H.tocoo(), DIFFERENCES, "sparse"),
        (aslinearoperator(H), "diff1", "krylov"),
        (H, aslinearoperator(DIFFERENCES), "krylov"),
        (pylops.signalprocessing.Convolve1D(SIZE, TAPS, offset=8), "diff1", "krylov"),
    ],
)
def test_every_form_of_a_matrix(dense, matrix, prior, engine):
    result = varinv.solve(matrix, D, prior=prior)
    assert result.engine == engine
    assert_near(result, dense)


@pytest.mark.parametrize("engine", ["sparse", "krylov"])
def test_what_is_computed_on_demand(dense, engine):
    weights = np.random.default_rng(1).random((1, SIZE))
    result = varinv.solve(H, D, prior="diff1", engine=engine, functional=weights)
    covariance = dense.cov()
    assert np.allclose(result.cov(), covariance, atol=0.03 * covariance.max())
    assert np.allclose(result.resolution(), dense.resolution(), atol=0.003)
    assert result.derived["functional1"].sd == pytest.approx(np.sqrt(weights @ covariance @ weights.T).item(), rel=0.02)
    draws = result.sample(400)
    assert np.max(np.abs(draws.mean(axis=0) - dense.mean) / dense.sd) < 0.3
    assert np.mean(draws.std(axis=0) / dense.sd) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in ("vb", "vb-point", "map", "tikhonov")]
    + [{"method": "tikhonov", "rule": "discrepancy", "sigma": 0.1}, {"preset": "published"}, {"lambda_": 300}],
)
def test_other_methods(options):
    result = varinv.solve(H, D, prior="diff1", noise="gaussian", **options)
    assert result.engine == "sparse"
    assert_near(result, varinv.solve(H.toarray(), D, prior="diff1", noise="gaussian", **options))


def test_low_noise_falls_back_on_a_dense_engine():
    wide = sparse.vstack([H @ H @ H, H @ H @ H])
    d = wide @ np.sin(np.arange(SIZE) / 25) + 1e-9 * np.random.default_rng(3).standard_normal(2 * SIZE)
    result = varinv.solve(wide, d, noise="gaussian")
    assert result.engine == "dense"
    assert result.hyper["sigma"].median == pytest.approx(1e-9, rel=0.1)


@pytest.mark.parametrize("wrap", [lambda operator: operator, lambda operator: (2 * operator).T * 0.5])
def test_matvec_receives_only_vectors(dense, wrap):
    buffer = np.empty(SIZE)

    def convolve(vector):
        assert vector.shape == (SIZE,)
        return ndimage.convolve1d(vector, TAPS, mode="constant", output=buffer)

    operator = wrap(LinearOperator(H.shape, convolve, convolve, dtype=float))
    assert_near(varinv.solve(operator, D, prior="diff1", noise="gaussian"), dense)


def test_a_given_matmat_receives_blocks(dense):
    block_widths = []

    def multiply_block(block):
        block_widths.append(block.shape[1])
        return H @ block

    operator = LinearOperator(H.shape, H.dot, H.dot, multiply_block, float, multiply_block)
    assert_near(varinv.solve(operator, D, prior="diff1", noise="gaussian"), dense)
    assert max(block_widths) > 1


def test_a_wrong_adjoint_is_refused():
    asymmetric = sparse.tril(H)
    with pytest.raises(varinv.InputError, match="not its transpose"):
        varinv.solve(LinearOperator(H.shape, asymmetric.dot, asymmetric.dot), D)


def test_an_operators_exception_propagates():
    calls = []

    def product(x):
        calls.append(1)
        return H @ x if len(calls) < 50 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        varinv.solve(LinearOperator(H.shape, product, H.T.dot), D, prior="diff1")


def test_deconvolve(tmp_path):
    random, psf = np.random.default_rng(2), np.outer(TAPS, TAPS)[::2, ::2]
    x = ndimage.gaussian_filter(random.standard_normal((50, 70)), 3)
    image, mask = ndimage.convolve(x, psf) + 0.02 * random.standard_normal(x.shape), random.random(x.shape) < 0.1
    result = varinv.deconvolve(np.where(mask, 1e3, image), psf, mask=mask, prior="diff2")
    assert result.mean.shape == result.fitted.shape == result.sample(2).shape[1:] == x.shape
    assert np.mean((result.lower < x) & (x < result.upper)) > 0.9
    assert np.array_equal(result.mean, varinv.deconvolve(np.where(mask, np.nan, image), psf, prior="diff2").mean)
    assert result.plot().axes[0].images[0].get_array().shape == x.shape
    result.report(tmp_path / "page.html")
    assert "Missing pixels" in (tmp_path / "page.html").read_text()

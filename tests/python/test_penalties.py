"""The argument `penalties`: names, paths, arrays and sparse matrices as the terms of one prior."""

from pathlib import Path

import numpy as np
import pytest
import varinv
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

SIZE = 24
X = (np.arange(SIZE) + 0.5) / SIZE
H = np.exp(-(((np.linspace(0, 1, 60)[:, None] - X) / 0.05) ** 2) / 2) / 3
D = H @ np.exp(-(((X - 0.4) / 0.1) ** 2) / 2) + 0.03 * np.random.default_rng(0).standard_normal(60)
DIFF2 = np.diff(np.eye(SIZE), 2, axis=0)


def assert_near(result, expected, tolerance):
    assert np.max(np.abs(result.mean - expected.mean) / expected.sd) < tolerance
    assert np.max(np.abs(result.sd / expected.sd - 1)) < tolerance


@pytest.fixture(scope="module")
def chains():
    return varinv.solve(H, D, penalties=["identity", "diff2"], noise="gaussian", method="mcmc", draws=3000)


@pytest.mark.parametrize(
    "term", ["diff2", DIFF2, sparse.coo_array(DIFF2), Path("L.npy")], ids=lambda term: type(term).__name__
)
def test_every_form_of_a_term_matches_the_sampler(chains, term):
    np.save("L.npy", DIFF2)
    result = varinv.solve(H, D, penalties=["identity", term], noise="gaussian")
    assert set(result.hyper) == {"sigma", "lambda(1)", "lambda(2)"}
    assert_near(result, chains, 0.15)


def test_one_term_equals_prior():
    assert_near(varinv.solve(H, D, penalties=[DIFF2]), varinv.solve(H, D, prior=DIFF2), 1e-9)


def test_regressor_takes_penalties():
    regressor = varinv.Regressor(noise="gaussian", options={"penalties": ["identity", DIFF2]}).fit(H, D)
    assert set(regressor.hyper_) == {"sigma", "lambda(1)", "lambda(2)"}


def test_studies_take_penalties():
    arguments = {"penalties": [sparse.eye(SIZE), DIFF2]}
    for study in varinv.compare(H, D, noise=["gaussian", "t"], **arguments), varinv.sensitivity(H, D, **arguments):
        assert {result.prior for result in study.results.values()} == {"penalties"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"penalties": "diff1"}, "a list"),
        ({"penalties": DIFF2}, "a list"),
        ({"penalty": ["diff1", "diff2"]}, "give penalties="),
        ({"penalties": ["diff1", np.ones(SIZE)]}, r"penalties\[1\]"),
        ({"penalties": [aslinearoperator(DIFF2)]}, r"penalties\[0\]"),
        ({"penalties": ["diff1", DIFF2.T]}, "penalty 2 has 22 columns"),
        ({"penalties": ["diff1", DIFF2 * np.nan]}, "penalty 2"),
        ({"penalties": [DIFF2] * 5}, "at most 4"),
        ({"penalties": [DIFF2], "prior": "diff1"}, "not both"),
    ],
)
def test_invalid_terms_are_rejected(arguments, message):
    with pytest.raises(varinv.InputError, match=message):
        varinv.solve(H, D, **arguments)

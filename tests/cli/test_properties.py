"""Invariance properties of the posterior, on randomly generated models."""

import numpy as np
import pytest
from problems import make_blur_matrix, make_bump
from reference import assert_moments, assert_same

pytestmark = pytest.mark.parametrize("seed", range(24))


@pytest.fixture
def model(seed):
    """H, d and options. With correlation=none the posterior is invariant to row order."""
    rng = np.random.default_rng(seed)
    n = rng.integers(40, 200)
    m = rng.integers(8, 35)
    h = make_blur_matrix(n, m, rng.uniform(0.03, 0.1))
    noise = ["gaussian", "t", "skew-t", "auto"][seed % 4]
    errors = rng.standard_normal(n) if noise == "gaussian" else rng.standard_t(4, n)
    options = {"noise": noise, "correlation": "none", "prior": rng.choice(["identity", "diff1", "diff2", "tv"])}
    options |= {"nonneg": bool(rng.random() < 0.3), "method": rng.choice(["refined", "vb"])}
    return h, h @ (0.2 + make_bump(m)) + 10 ** rng.uniform(-3, -1.3) * errors, options


def get_tolerance(*results):
    """Return the tolerance in sds. MCMC chains decorrelate after one rounding difference, so they get a larger one."""
    return 0.3 if any(result.method == "mcmc" for result in results) else 0.01


def test_scale_invariance(varinv, model, seed):
    h, d, options = model
    data_scale, solution_scale = 10 ** np.random.default_rng(seed).uniform(-15, 15, 2)
    baseline = varinv.solve(h, d, **options)
    scaled = varinv.solve(h * data_scale / solution_scale, d * data_scale, **options)
    assert_moments(
        scaled.mean / solution_scale,
        scaled.sd / solution_scale,
        (baseline.mean, baseline.sd),
        get_tolerance(baseline, scaled),
    )
    assert (scaled.noise, scaled.outliers) == (baseline.noise, baseline.outliers)


def test_row_permutation_invariance(varinv, model, seed):
    h, d, options = model
    order = np.random.default_rng(seed).permutation(len(d))
    baseline = varinv.solve(h, d, **options)
    shuffled = varinv.solve(h[order], d[order], **options)
    assert_same(shuffled, baseline, get_tolerance(baseline, shuffled))
    assert sorted(order[np.array(shuffled.outliers, int) - 1] + 1) == baseline.outliers


def test_each_matches_single_solve(varinv, model):
    h, d, options = model
    single = varinv.solve(h, d, **options)
    first, _, repeated = varinv.solve(h, np.column_stack([d, d[::-1], d]), each=True, **options)
    assert_same(first, single, get_tolerance(single, first))
    assert_same(repeated, single, get_tolerance(single, repeated))


def test_engine_and_thread_count_invariance(varinv, model):
    h, d, options = model
    baseline = varinv.solve(h, d, engine="dense", threads=1, **options)
    is_conjugate = options["noise"] == "gaussian" and options["prior"] != "tv" and not options["nonneg"]
    for engine in ("dense", "lowrank", "sparse")[: 2 + is_conjugate]:
        other = varinv.solve(h, d, engine=engine, threads=3, **options)
        assert_same(other, baseline, get_tolerance(baseline, other))

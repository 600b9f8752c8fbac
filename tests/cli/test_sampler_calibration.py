"""Simulation-based calibration: under proper priors, the truth's rank among the draws is uniform.

The problem is small, and some rows have high leverage, so that every MCMC kernel is exercised.
"""

import numpy as np
import pytest
from problems import make_blur_matrix
from reference import find_skew_t_mode
from scipy import stats

ROW_COUNT = 14
UNKNOWN_COUNT = 6
SIMULATION_COUNT = 300
RETAINED_DRAW_COUNT = 19
THINNING = 20
H = np.vstack([make_blur_matrix(ROW_COUNT - 2, UNKNOWN_COUNT, 0.12), 3 * np.eye(UNKNOWN_COUNT)[[0, 3]]])
FIRST_DIFFERENCES = np.eye(UNKNOWN_COUNT) - np.eye(UNKNOWN_COUNT, k=-1)


def draw_unknowns(rng, options):
    """Draw (x, lambda) by rejection. Bounds truncate the joint prior, so a rejection redraws both."""
    while True:
        lambda_ = rng.gamma(3, 1 / 3) if "eta" not in options else 1
        is_laplace = options["prior"] in ("tv", "sparse")
        terms = (
            rng.laplace(0, 1 / lambda_, UNKNOWN_COUNT) if is_laplace else rng.normal(0, lambda_**-0.5, UNKNOWN_COUNT)
        )
        x = np.linalg.solve(FIRST_DIFFERENCES, terms) if "ends" in options else terms
        if np.all((options.get("lower", -np.inf) <= x) & (x <= options.get("upper", np.inf))):
            return x, lambda_


def simulate_data(rng, options):
    family = options["noise"]
    x, lambda_ = draw_unknowns(rng, options)
    nu = 0.5 + rng.exponential(2) if family in ("t", "skew-t") else np.inf
    alpha = rng.normal(0, 5) if "skew" in family else 0
    sigmas = rng.gamma(3, 1 / 0.03, 2) ** -0.5
    w = rng.gamma(nu / 2, 2 / nu, ROW_COUNT) if np.isfinite(nu) else 1
    u = (alpha * np.abs(rng.standard_normal(ROW_COUNT)) + rng.standard_normal(ROW_COUNT)) / np.sqrt((1 + alpha**2) * w)
    errors = (u - find_skew_t_mode(alpha, nu)) * sigmas[np.arange(ROW_COUNT) % 2 * ("columns" in options)]
    rho = rng.uniform(-0.995, 0.995) if "correlation" in options else 0
    for i in range(1, ROW_COUNT):
        errors[i] = rho * errors[i - 1] + np.sqrt(1 - rho**2) * errors[i]
    if "eta" in options:
        x *= sigmas[0] / np.sqrt(options["eta"])
    hyperparameters = {"lambda": lambda_} if "eta" not in options else {}
    hyperparameters |= {"sigma(0)": sigmas[0], "sigma(1)": sigmas[1]} if "columns" in options else {"sigma": sigmas[0]}
    return H @ x + errors, x, hyperparameters | {"nu": nu, "alpha": alpha, "rho": rho}


def compute_ranks(path, d, x, hyperparameters):
    """Return the truth's rank for each parameter, and for the misfit, which detects a sampler that ignores the data."""
    names = path.read_text().partition("\n")[0].replace('"', "").split(",")
    draws = np.loadtxt(path, delimiter=",", skiprows=1)[THINNING - 1 :: THINNING]
    truth = hyperparameters | {f"x.{j + 1}": x[j] for j in range(UNKNOWN_COUNT)}
    ranks = {name: np.sum(draws[:, k] < truth[name]) for k, name in enumerate(names) if name in truth}
    misfits = np.log(np.abs(d - np.vstack([x, draws[:, -UNKNOWN_COUNT:]]) @ H.T)).sum(axis=1)
    return ranks | {"misfit": np.sum(misfits[1:] < misfits[0])}


RANDOM_WALK_PRIOR = {"prior": "diff1", "ends": "zero,free"}
MODELS = {
    "gaussian": {"noise": "gaussian", **RANDOM_WALK_PRIOR},
    "t": {"noise": "t", **RANDOM_WALK_PRIOR},
    "t, fixed eta": {"noise": "t", "prior": "identity", "eta": 0.01},
    "skew-normal": {"noise": "skew-normal", "prior": "identity"},
    "skew-t": {"noise": "skew-t", **RANDOM_WALK_PRIOR},
    "ar1": {"noise": "gaussian", "correlation": "ar1", **RANDOM_WALK_PRIOR},
    "t, ar1": {"noise": "t", "correlation": "ar1", "prior": "identity"},
    "groups": {"noise": "t", "columns": "d=1,noise-group=2", "prior": "identity"},
    "lower bound": {"noise": "gaussian", "lower": 0, **RANDOM_WALK_PRIOR},
    "box, t": {"noise": "t", "lower": -0.5, "upper": 1.5, "prior": "identity"},
    "lower bound, skew-t": {"noise": "skew-t", "lower": 0, **RANDOM_WALK_PRIOR},
    "tv": {"noise": "gaussian", "prior": "tv", "ends": "zero,free"},
    "sparse, t": {"noise": "t", "prior": "sparse"},
    "tv, lower bound": {"noise": "gaussian", "prior": "tv", "ends": "zero,free", "lower": 0},
}


@pytest.mark.parametrize("model", MODELS)
def test_ranks_are_uniform(varinv, model):
    rng = np.random.default_rng(0)
    options = MODELS[model]
    simulations = [simulate_data(rng, options) for _ in range(SIMULATION_COUNT)]
    priors = {"tau_prior": "3,0.03", "lambda_prior": None if "eta" in options else "3,3"}
    priors["nu_rate"] = 0.5 if options["noise"] in ("t", "skew-t") else None
    common_arguments = [
        "--method=mcmc",
        "--chains=1",
        "--threads=1",
        f"--draws={RETAINED_DRAW_COUNT * THINNING}",
        *varinv.format_options({"matrix": H, **priors, **options}),
    ]

    def sample_and_rank(k):
        d = simulations[k][0]
        table = np.column_stack([d, np.arange(ROW_COUNT) % 2]) if "columns" in options else d
        process = varinv.run("solve", varinv.write_file(f"d{k}", table), *common_arguments, seed=k, out=k)
        assert process.returncode in (0, 3), process.stderr
        return compute_ranks(varinv.directory / str(k) / "draws-1.csv", *simulations[k])

    ranks = [sample_and_rank(k) for k in range(SIMULATION_COUNT)]
    p_values = {
        name: stats.chisquare(np.bincount([r[name] // 2 for r in ranks], minlength=10)).pvalue for name in ranks[0]
    }
    print(model, f"smallest of {len(p_values)} p-values: {min(p_values.values()):.3f}")
    assert min(p_values.values()) > 0.002 / len(p_values), p_values

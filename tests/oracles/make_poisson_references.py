"""Write poisson.json: simulated counts, and their posterior moments from a NumPy random-walk Metropolis sampler.

The model is rate = (H x + E c + background) / gain, with a flat prior on c and on log lambda. Integrating lambda out
leaves the prior |D (x - prior_mean)|^-rank, where D takes first differences. Read noise has its exact likelihood, the
convolution of a Poisson and a normal distribution. Run this file from any directory; it takes about a minute.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import special, stats

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))
from problems import make_blur_matrix, make_midpoints

ROW_COUNT, UNKNOWN_COUNT = 60, 20
CHAIN_COUNT, WARMUP_ROUNDS, ROUND_LENGTH, SAMPLING_ROUNDS = 200, 8, 500, 16
MATRIX = make_blur_matrix(ROW_COUNT, UNKNOWN_COUNT, 0.03)
PEAK = np.exp(-(((make_midpoints(UNKNOWN_COUNT) - 0.4) / 0.12) ** 2) / 2)
EXTRA_COLUMN = (np.arange(ROW_COUNT) % 3 == 0).astype(float)

# name: (true x in counts, options of the command)
CASES = {
    "high-counts": (2e4 * PEAK + 500, {}),
    "low-counts": (10 * PEAK + 0.2, {}),
    "nonneg": (15 * PEAK, {"nonneg": True}),
    "background": (40 * PEAK, {"background": 6}),
    "gain": (60 * PEAK + 2, {"gain": 0.37, "background": 1.5}),
    "read-noise": (80 * PEAK + 3, {"gain": 2, "read_noise": 6, "nonneg": True}),
    "missing-rows": (50 * PEAK + 3, {}),
    "prior-mean": (
        50 * PEAK + 40 * make_midpoints(UNKNOWN_COUNT),
        {"prior_mean": list(40 * make_midpoints(UNKNOWN_COUNT))},
    ),
    "extra-column": (50 * PEAK + 3, {"extra": list(EXTRA_COLUMN)}),
}


def make_log_likelihood(counts, read_noise):
    """Return the function from rates, with a row for each chain, to log likelihoods. All arguments are in counts."""
    if read_noise == 0:
        return lambda rates: (special.xlogy(counts, rates) - rates).sum(axis=1)
    root_step = 0.002
    photons = np.arange(400)
    table_rates = np.arange(0, 15, root_step) ** 2
    table = stats.norm.pdf(counts[:, None], photons, read_noise) @ stats.poisson.pmf(photons[:, None], table_rates)
    log_table = np.log(table + 1e-300)
    rows = np.arange(len(counts))
    return lambda rates: log_table[rows, np.rint(np.sqrt(rates) / root_step).astype(int)].sum(axis=1)


def make_log_posterior(design, data, options):
    gain = options.get("gain", 1)
    is_observed = ~np.isnan(data)
    compute_log_likelihood = make_log_likelihood(data[is_observed] / gain, options.get("read_noise", 0) / gain)

    def compute_log_posterior(states):
        x = states[:, :UNKNOWN_COUNT]
        rates = (states @ design[is_observed].T + options.get("background", 0)) / gain
        is_feasible = (rates > 0).all(axis=1)
        if options.get("nonneg"):
            is_feasible &= (x >= 0).all(axis=1)
        penalty = (np.diff(x - options.get("prior_mean", 0)) ** 2).sum(axis=1)
        log_density = compute_log_likelihood(np.abs(rates)) - (UNKNOWN_COUNT - 1) / 2 * np.log(penalty)
        return np.where(is_feasible, log_density, -np.inf)

    return compute_log_posterior


def sample_posterior(rng, compute_log_posterior, start):
    """Return draws indexed by (iteration, chain, unknown). The proposal covariance adapts during warmup only."""
    states = np.tile(start, (CHAIN_COUNT, 1))
    log_density = compute_log_posterior(states)
    cholesky_factor = np.diag(np.sqrt(start) / 2)
    step_size = 0.3
    draws = []
    for round_index in range(WARMUP_ROUNDS + SAMPLING_ROUNDS):
        is_warmup = round_index < WARMUP_ROUNDS
        for iteration in range(ROUND_LENGTH):
            proposals = states + step_size * rng.standard_normal(states.shape) @ cholesky_factor.T
            proposed_density = compute_log_posterior(proposals)
            is_accepted = rng.exponential(size=CHAIN_COUNT) > log_density - proposed_density
            states = np.where(is_accepted[:, None], proposals, states)
            log_density = np.where(is_accepted, proposed_density, log_density)
            if is_warmup:
                step_size *= np.exp(0.1 * (is_accepted.mean() - 0.2))
            elif iteration % 20 == 0:
                draws.append(states)
        if round_index < WARMUP_ROUNDS - 1:
            cholesky_factor = np.linalg.cholesky(np.cov(states.T))
    return np.array(draws)


def make_case(name):
    rng = np.random.default_rng(list(name.encode()))
    truth, options = CASES[name]
    gain, background = options.get("gain", 1), options.get("background", 0)
    design = MATRIX
    if "extra" in options:
        design, truth = np.column_stack([MATRIX, EXTRA_COLUMN]), np.append(truth, 10)
    data = gain * rng.poisson(design @ truth + background / gain) + rng.normal(
        0, options.get("read_noise", 0), ROW_COUNT
    )
    if name == "missing-rows":
        data[[0, 7, 22, 23, 24, 25, 41]] = np.nan
    draws = sample_posterior(rng, make_log_posterior(design, data, options), gain * (truth + 0.5))
    standard_error = draws.mean(axis=0).std(axis=0) / np.sqrt(CHAIN_COUNT) / draws.std(axis=(0, 1))
    assert standard_error.max() < 0.025, f"{name}: the Monte Carlo error is {standard_error.max():.3f} sd"
    draws = draws.reshape(-1, len(truth))
    x, fitted = draws[:, :UNKNOWN_COUNT], draws @ design.T + background
    moments = {"mean": x.mean(0), "sd": x.std(0), "fitted": fitted.mean(0), "fitted_sd": fitted.std(0)}
    return {"options": options, "data": [None if np.isnan(value) else value for value in data]} | {
        key: [float(f"{value:.6g}") for value in values] for key, values in moments.items()
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(make_case(name))}" for name in CASES]
    Path(__file__).with_name("poisson.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

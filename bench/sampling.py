"""MCMC: effective sample size (ESS) per second against other samplers, and mixing under grid refinement."""

import contextlib
import io
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import arviz  # Before any worker starts: its first import of the day writes a cache file, and workers would race.
import numpy as np
from harness import Array, CSolver, make_matrix, mark_if_missed, measure_seconds, print_header, print_row, simulate_data
from robust import PEER_CHAIN_COUNT, run_t_model_nuts, simulate_skew_t_data

CHAIN_COUNT, DRAW_COUNT = 4, 1000
HYPERPARAMETER_COUNTS = {"gaussian": 3, "t": 4, "skew-t": 5}
GIBBS_WARMUP, GIBBS_DRAWS = 200, 2000


def compute_min_ess(chains: Array) -> float:
    """The minimum over the variables of ArviZ's bulk and tail ESS. The axes are chain, draw and variable."""
    variables = np.moveaxis(chains, 2, 0)
    return min(float(arviz.ess(variable, method=method)) for variable in variables for method in ("bulk", "tail"))


def sample_varinv(h: Array, data: Array, **options: str) -> Array:
    """The axes are chain, draw and variable."""
    buffer = np.empty((h.shape[1] + 6, CHAIN_COUNT, DRAW_COUNT))
    CSolver(h, data, buffer, intervals=False, method="mcmc", draws=str(DRAW_COUNT), **options)()
    variable_count = h.shape[1] + HYPERPARAMETER_COUNTS[options["noise"]]
    return buffer[:variable_count].transpose(1, 2, 0)


def create_gibbs_sampler(x: Any, forward_model: Any, d: Array, inner_iterations: int) -> Any:
    """CUQIpy's hierarchical Gibbs sampler, as in its manual. The prior `x` is conditional on `prior_precision`."""
    from cuqi import distribution, sampler

    prior_precision = distribution.Gamma(1, 1e-4, name="prior_precision")
    noise_precision = distribution.Gamma(1, 1e-4, name="noise_precision")
    y = distribution.Gaussian(forward_model(x), prec=lambda noise_precision: noise_precision, name="y")
    posterior = distribution.JointDistribution(prior_precision, noise_precision, x, y)(y=d)
    steps = {
        "x": sampler.LinearRTO(maxit=inner_iterations),
        "prior_precision": sampler.Conjugate(),
        "noise_precision": sampler.Conjugate(),
    }
    return sampler.HybridGibbs(posterior, steps)


def run_gibbs_chain(h: Array, d: Array, seed: int) -> tuple[float, Array]:
    """The seconds of sampling, without the warm-up; and the draws."""
    from cuqi import distribution, model
    from threadpoolctl import threadpool_limits

    np.random.seed(seed)
    x = distribution.Gaussian(np.zeros(h.shape[1]), prec=lambda prior_precision: prior_precision, name="x")
    gibbs = create_gibbs_sampler(x, model.LinearModel(h), d, inner_iterations=200)
    with threadpool_limits(1), contextlib.redirect_stderr(io.StringIO()):
        gibbs.warmup(GIBBS_WARMUP)
        start = time.perf_counter()
        gibbs.sample(GIBBS_DRAWS)
        elapsed = time.perf_counter() - start
    return elapsed, np.vstack([variable.samples for variable in gibbs.get_samples().values()]).T[GIBBS_WARMUP:]


def run_gibbs(h: Array, d: Array) -> tuple[float, Array]:
    with ProcessPoolExecutor(PEER_CHAIN_COUNT, get_context("spawn")) as pool:
        times, chains = zip(*pool.map(partial(run_gibbs_chain, h, d), range(PEER_CHAIN_COUNT)), strict=True)
    return max(times), np.array(chains)


def compare_samplers() -> None:
    print_header("Minimum ESS per second, 256×128 blur", "Noise", "varinv", "Peer", "Peer's rate", "Ratio", "Target")
    h = make_matrix("blur0.03", 256, 128)
    gaussian_data, t_data = simulate_data(h), simulate_skew_t_data(h)
    cases: list[tuple[str, Array, str, int, Callable[[], tuple[float, Array]]]] = [
        ("gaussian", gaussian_data, "CUQIpy's Gibbs", 300, lambda: run_gibbs(h, gaussian_data[0])),
        ("t", t_data, "NUTS, diagonal mass", 5, lambda: run_t_model_nuts(h, t_data[0], dense_mass=False)[1:]),
        ("t", t_data, "NUTS, dense mass", 5, lambda: run_t_model_nuts(h, t_data[0], dense_mass=True)[1:]),
    ]
    for noise, data, peer_name, target, run_peer in cases:
        sample = partial(sample_varinv, h, data, noise=noise, prior="identity")
        varinv_time = measure_seconds(sample)  # It includes the warm-up and the diagnostics.
        peer_time, peer_draws = run_peer()
        varinv_rate = compute_min_ess(sample()) / varinv_time
        peer_rate = compute_min_ess(peer_draws) / peer_time
        ratio = varinv_rate / peer_rate
        ratio_cell = mark_if_missed(f"{ratio:.0f}", ratio >= target)
        print_row(noise, f"{varinv_rate:,.0f}", peer_name, f"{peer_rate:.1f}", ratio_cell, target)


def measure_grid_dependence() -> None:
    sizes = (40, 160, 640)
    print_header("Sweeps per effective draw of lambda, blur with 256 data", "Model", *(f"m = {m}" for m in sizes))
    for options in [
        {"noise": "gaussian", "prior": "diff2"},
        {"noise": "t", "prior": "diff2"},
        {"noise": "skew-t", "prior": "diff2"},
        {"noise": "gaussian", "prior": "tv"},
        {"noise": "gaussian", "prior": "diff2", "nonneg": "true"},
    ]:
        cells = []
        for m in sizes:
            h = make_matrix("blur0.03", 256, m)
            alpha = 4 if options["noise"] == "skew-t" else 0
            data = simulate_data(h) if options["noise"] == "gaussian" else simulate_skew_t_data(h, alpha)
            lambda_draws = sample_varinv(h, data, **options)[:, :, 1:2]
            cells.append(f"{CHAIN_COUNT * DRAW_COUNT / compute_min_ess(lambda_draws):.1f}")
        print_row(", ".join(name if value == "true" else value for name, value in options.items()), *cells)

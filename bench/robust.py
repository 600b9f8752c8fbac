"""Heavy-tailed and skewed noise: speed against NUTS, and the cost of each noise family."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gaussian import solve_bayesian_ridge
from harness import (
    Array,
    CSolver,
    format_time,
    make_matrix,
    make_true_solution,
    mark_if_missed,
    measure_seconds,
    print_header,
    print_row,
    simulate_data,
)

PEER_CHAIN_COUNT = os.cpu_count() or 1
TARGET_ESS = 400  # A peer's sampling time is scaled to this effective sample size.
NUTS_WARMUP, NUTS_DRAWS = 500, 1000


def simulate_skew_t_data(h: Array, alpha: float = 0, nu: float = 3) -> Array:
    """One data set, as a row. The noise scale is 1% of the largest exact datum."""
    rng = np.random.default_rng(1)
    exact = h @ make_true_solution(h.shape[1])
    skew_normal = (alpha * np.abs(rng.standard_normal(len(h))) + rng.standard_normal(len(h))) / np.hypot(1, alpha)
    latent_weights = rng.gamma(nu / 2, 2 / nu, len(h))
    return np.asarray(exact + 0.01 * np.abs(exact).max() * skew_normal / np.sqrt(latent_weights))[None]


def define_t_model(h: Any, d: Any) -> None:
    """varinv's model with t noise and the identity prior, in NumPyro."""
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions

    flat = distributions.ImproperUniform(distributions.constraints.real, (), ())
    log_sigma = numpyro.sample("log_sigma", flat)
    log_lambda = numpyro.sample("log_lambda", flat)
    nu = 0.5 + numpyro.sample("nu_excess", distributions.Exponential(0.1))
    x = numpyro.sample("x", distributions.Normal(0, jnp.exp(-log_lambda / 2)).expand([h.shape[1]]).to_event(1))
    numpyro.sample("d", distributions.StudentT(nu, h @ x, jnp.exp(log_sigma)), obs=d)


def run_nuts(
    model: Callable[..., None], inputs: tuple[Array, ...], initial_values: dict[str, Any], dense_mass: bool
) -> tuple[float, float, Array]:
    """The seconds of warm-up and of sampling, without compilation; and chains of the variables in `initial_values`."""
    import jax
    import numpyro

    numpyro.set_host_device_count(PEER_CHAIN_COUNT)
    numpyro.enable_x64()
    given_values = {name: value for name, value in initial_values.items() if value is not None}
    strategy = numpyro.infer.init_to_value(values=given_values)
    kernel = numpyro.infer.NUTS(model, dense_mass=dense_mass, init_strategy=strategy)
    keys = jax.random.split(jax.random.PRNGKey(0), PEER_CHAIN_COUNT)
    states = [kernel.init(key, NUTS_WARMUP, model_args=inputs, model_kwargs={}) for key in keys]

    def take_step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, inputs, {})
        return state, jax.numpy.hstack([state.z[name] for name in initial_values])

    def time_steps(state: Any, step_count: int) -> tuple[float, Any, Array]:
        compiled = jax.pmap(lambda s: jax.lax.scan(take_step, s, length=step_count)).lower(state).compile()
        start = time.perf_counter()
        state, draws = jax.block_until_ready(compiled(state))
        return time.perf_counter() - start, state, np.asarray(draws)

    initial_state = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *states)
    warmup_time, adapted_state, _ = time_steps(initial_state, NUTS_WARMUP)
    sampling_time, _, draws = time_steps(adapted_state, NUTS_DRAWS)
    return warmup_time, sampling_time, draws


def run_t_model_nuts(h: Array, d: Array, dense_mass: bool) -> tuple[float, float, Array]:
    initial_values = {"x": None, "log_sigma": 0.0, "log_lambda": 0.0, "nu_excess": 5.0}
    return run_nuts(define_t_model, (h, d), initial_values, dense_mass)


def compare_with_nuts() -> None:
    from numpyro.diagnostics import effective_sample_size

    print_header(
        "t noise on a 256×128 blur, against NumPyro's NUTS",
        "Mass matrix",
        "varinv",
        "NUTS",
        "Ratio (at least 25)",
        "Largest difference in means, in sds",
    )
    h = make_matrix("blur0.03", 256, 128)
    data = simulate_skew_t_data(h)
    solver = CSolver(h, data, noise="t", prior="identity")
    varinv_time = measure_seconds(solver)
    for dense_mass in (False, True):
        warmup_time, sampling_time, draws = run_t_model_nuts(h, data[0], dense_mass)
        x = draws[:, :, : h.shape[1]]
        nuts_time = warmup_time + sampling_time * TARGET_ESS / effective_sample_size(x).min()
        differences = np.abs(solver.mean - x.mean(axis=(0, 1))) / x.std(axis=(0, 1))
        ratio = nuts_time / varinv_time
        print_row(
            "dense" if dense_mass else "diagonal",
            format_time(varinv_time),
            format_time(nuts_time),
            mark_if_missed(f"{ratio:.0f}", ratio >= 25),
            f"{differences.max():.2f}",
        )


def time_noise_families() -> None:
    print_header("The cost of skewness", "Problem", "t", "skew-t", "Ratio (at most 3)", "BayesianRidge, Gaussian")
    for kind, n, m in [("blur0.03", 256, 128), ("gravity", 4000, 2000)]:
        h = make_matrix(kind, n, m)
        skewed_data = simulate_skew_t_data(h, alpha=4)
        t_time = measure_seconds(CSolver(h, simulate_skew_t_data(h), noise="t", prior="identity"))
        skew_t_time = measure_seconds(CSolver(h, skewed_data, noise="skew-t", prior="identity"))
        ridge_time = measure_seconds(partial(solve_bayesian_ridge, h, skewed_data[0]))
        ratio = skew_t_time / t_time
        ratio_cell = mark_if_missed(f"{ratio:.2f}", ratio <= 3)
        print_row(f"{n}×{m} {kind}", format_time(t_time), format_time(skew_t_time), ratio_cell, format_time(ridge_time))


def measure_row_scaling() -> None:
    print_header("Time per row, gravity with 200 unknowns", "Rows", "t", "skew-t")
    for n in (1000, 10_000, 100_000, 1_000_000):
        h = make_matrix("gravity", n, 200)
        cells = []
        for noise, alpha in [("t", 0), ("skew-t", 4)]:
            seconds = measure_seconds(CSolver(h, simulate_skew_t_data(h, alpha), noise=noise, prior="identity"))
            cells.append(f"{1e6 * seconds / n:.1f} µs")
        print_row(f"{n:,}", *cells)


def time_noise_selection() -> None:
    print_header("Automatic noise on Gaussian data, 4000×2000", "Kernel", "gaussian", "auto", "Ratio (at most 2)")
    for kind in ("gravity", "blur0.01", "abel", "random"):
        h = make_matrix(kind, 4000, 2000)
        data = simulate_data(h)
        gaussian_time = measure_seconds(CSolver(h, data, noise="gaussian", prior="identity"))
        auto_time = measure_seconds(CSolver(h, data, prior="identity"))
        ratio = auto_time / gaussian_time
        print_row(kind, format_time(gaussian_time), format_time(auto_time), mark_if_missed(f"{ratio:.2f}", ratio <= 2))

"""Nonlinear models: batches against lmfit, Darcy flow against Gauss-Newton, and samplers against their peers."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import varinv
from darcy import DarcyModel, draw_log_permeability, run_gauss_newton_cg
from harness import BUILD_DIRECTORY, COMMAND, Array, get_pointer, mark_if_missed, print_header, print_row
from robust import TARGET_ESS, run_nuts
from sampling import compute_min_ess
from scipy import optimize, special

# A child's peak memory includes that of its parent at the fork, so a small process starts the command.
PRINT_USAGE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"
)
FLOW_NOISE, FLOW_ALPHA, FLOW_NU = 0.2, 4, 4
FLOW_DATA_COUNT, FLOW_UNKNOWN_COUNT = 80, 20


def run_json_command(arguments: str, *paths: str) -> Any:
    """`arguments` is split at whitespace, and `paths` are not."""
    return json.loads(subprocess.run([COMMAND, *arguments.split(), *paths, "--json"], capture_output=True).stdout)


def compute_jax_skew_t_log_density(u: Any, nu: Any, alpha: Any) -> Any:
    """JAX's incomplete beta function has no derivative in nu, so the t CDF is a Gauss-Legendre sum over an angle."""
    import jax.numpy as jnp
    from jax.scipy.special import betaln
    from numpyro.distributions import StudentT

    angle = jnp.arctan(alpha * u / jnp.sqrt(nu + u * u)) + np.pi / 2
    nodes, weights = np.polynomial.legendre.leggauss(16)
    integral = jnp.sin(angle[..., None] * (nodes + 1) / 2) ** nu @ weights * angle
    return StudentT(nu).log_prob(u) + jnp.log(integral) - betaln((nu + 1) / 2, 0.5)


def define_growth_model(age: Any, length: Any) -> None:
    """varinv's model, with the errors centred near their mean. That only rescales Linf, and NUTS mixes best with it."""
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions

    flat = distributions.ImproperUniform(distributions.constraints.real, (), ())
    max_length, rate, t0, log_sigma = (numpyro.sample(name, flat) for name in ("Linf", "K", "t0", "log_sigma"))
    nu = 0.5 + numpyro.sample("nu_excess", distributions.Exponential(0.1))
    alpha = numpyro.sample("alpha", distributions.Normal(0, 5))
    centre = np.sqrt(2 / np.pi) * alpha / jnp.sqrt(1 + alpha * alpha)
    predicted = max_length * -jnp.expm1(-rate * (age - t0))
    u = jnp.log(length / predicted) / jnp.exp(log_sigma) + centre
    numpyro.factor("d", compute_jax_skew_t_log_density(u, nu, alpha) - log_sigma)


def compare_growth_with_nuts() -> None:
    print_header("Minimum ESS per second, log-skew-t growth", "varinv", "NUTS", "Ratio", "Difference in K and t0")
    path = os.environ.get("PINFISH")
    if not path:
        print("Skipped: set PINFISH to a CSV of the pinfish data in R's fishmethods.")
        return
    table = np.genfromtxt(path, delimiter=",", names=True)
    start_time = time.perf_counter()
    result = run_json_command(
        "fit --model sl~Linf*(1-exp(-K*(age-t0))) --start Linf=200,K=0.3,t0=-1 --log-errors --noise skew-t "
        "--method mcmc --draws 4000",
        path,
    )
    varinv_time = time.perf_counter() - start_time
    varinv_rate = min(result["diagnostics"]["bulk_ess"], result["diagnostics"]["tail_ess"]) / varinv_time
    initial_values = {"Linf": 200.0, "K": 0.3, "t0": -1.0, "log_sigma": -2.0, "nu_excess": 5.0, "alpha": 0.0}
    _, nuts_time, draws = run_nuts(define_growth_model, (table["age"], table["sl"]), initial_values, dense_mass=True)
    nuts_rate = compute_min_ess(draws) / nuts_time
    differences = np.abs(draws.mean((0, 1))[1:3] - result["mean"][1:]) / result["sd"][1:]
    ratio = varinv_rate / nuts_rate
    ratio_cell = mark_if_missed(f"{ratio:.1f}", ratio >= 10)
    print_row(f"{varinv_rate:.0f}", f"{nuts_rate:.1f}", ratio_cell, f"{differences.max():.2f} sd")


def compute_flow_noise_log_density(u: Array) -> Array:
    """The skew-t log density, up to a constant."""
    skewing_factor = special.stdtr(FLOW_NU + 1, FLOW_ALPHA * u * np.sqrt((FLOW_NU + 1) / (FLOW_NU + u * u)))
    return np.asarray(np.log(skewing_factor) - (FLOW_NU + 1) / 2 * np.log1p(u * u / FLOW_NU))


def run_adaptive_metropolis(step_count: int) -> Array:
    """Haario's adaptive Metropolis on the flow demo, with an adaptive step size too, given the true noise."""
    simulator = ctypes.CDLL(str(BUILD_DIRECTORY / "bench" / "libsimulator.so"))
    simulator.create_flow_instance.restype = ctypes.POINTER(ctypes.c_double)
    data = np.ctypeslib.as_array(simulator.create_flow_instance(ctypes.c_double(FLOW_NOISE)), (FLOW_DATA_COUNT,))
    noise_mode = optimize.minimize_scalar(lambda u: -compute_flow_noise_log_density(u)).x
    water_cut = np.empty(FLOW_DATA_COUNT)

    def compute_log_posterior(x: Array) -> float:
        if simulator.evaluate_flow_model(get_pointer(x), get_pointer(water_cut)) != 0:
            return -np.inf
        return float(compute_flow_noise_log_density((data - water_cut) / FLOW_NOISE + noise_mode).sum() - x @ x / 2)

    rng = np.random.default_rng(0)
    chain = np.zeros((step_count, FLOW_UNKNOWN_COUNT))
    log_posterior = compute_log_posterior(chain[0])
    step_size = 0.1
    proposal_factor = np.eye(FLOW_UNKNOWN_COUNT)
    for k in range(1, step_count):
        proposal = chain[k - 1] + step_size * proposal_factor @ rng.standard_normal(FLOW_UNKNOWN_COUNT)
        proposed_log_posterior = compute_log_posterior(proposal)
        accepted = np.log(rng.uniform()) < proposed_log_posterior - log_posterior
        chain[k] = proposal if accepted else chain[k - 1]
        if accepted:
            log_posterior = proposed_log_posterior
        step_size *= np.exp((accepted - 0.234) / k**0.6)
        if k % 2000 == 0:
            covariance = np.cov(chain[k // 4 : k : 10].T)
            proposal_factor[:] = np.linalg.cholesky(covariance + 0.01 * np.eye(FLOW_UNKNOWN_COUNT))
    return chain[step_count // 5 :]


def compare_flow_with_metropolis() -> None:
    print_header("The flow demo, with the true noise", "varinv's solves", "Metropolis's", "Ratio", "Means", "Sds")
    result = run_json_command(f"demo flow --noise skew-t --sigma {FLOW_NOISE} --nu {FLOW_NU} --alpha {FLOW_ALPHA}")
    chain = run_adaptive_metropolis(400_000)
    metropolis_solves = len(chain) * TARGET_ESS / compute_min_ess(chain[None])
    differences = np.abs(chain.mean(0) - result["mean"]) / chain.std(0)
    sd_ratios = result["sd"] / chain.std(0)
    ratio = metropolis_solves / result["forward_solves"]
    print_row(
        result["forward_solves"],
        f"{metropolis_solves:,.0f}",
        mark_if_missed(f"{ratio:.0f}", ratio >= 50),
        f"within {differences.max():.2f} sd",
        f"{sd_ratios.min():.2f} to {sd_ratios.max():.2f}",
    )


def measure_flow_errors() -> None:
    print_header("The flow demo: relative error over 20 noise realisations", "Noise", "Median")
    for noise in ("gaussian", "skew-t"):
        errors = [run_json_command(f"demo flow --noise {noise} --seed {seed}")["error"] for seed in range(1, 21)]
        print_row(noise, f"{np.median(errors):.3f}")


def compare_groups_with_lmfit(group_count: int = 1000) -> None:
    print_header(f"{group_count} decays of 20 rows: seconds", "varinv, wall", "varinv, CPU", "lmfit", "Peak MB")
    import lmfit

    rng = np.random.default_rng(0)
    t = np.linspace(0, 5, 20)
    data = rng.uniform(2, 5, (group_count, 1)) * np.exp(-rng.uniform(0.5, 1.5, (group_count, 1)) * t) + 1
    data += 0.1 * rng.standard_normal(data.shape)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        table = np.column_stack([np.repeat(np.arange(group_count), 20), np.tile(t, group_count), data.ravel()])
        np.savetxt(file.name, table, delimiter=",", header="g,t,y", comments="", fmt="%.8g")
        arguments = [file.name, "--model", "y ~ a*exp(-b*t)+c", "--start", "a=1,b=1,c=0", "--by", "g", "--csv"]
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-S", "-c", PRINT_USAGE, COMMAND, "fit", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        wall_time = time.perf_counter() - start_time
    user_time, system_time, peak_kilobytes = map(float, process.stdout.split()[-3:])
    model = lmfit.Model(lambda t, a, b, c: a * np.exp(-b * t) + c)
    start_time = time.process_time()
    for y in data:
        model.fit(y, t=t, a=1, b=1, c=0)
    lmfit_time = time.process_time() - start_time
    print_row(
        mark_if_missed(f"{wall_time:.2f}", wall_time <= lmfit_time),
        f"{user_time + system_time:.2f}",
        f"{lmfit_time:.2f}",
        mark_if_missed(f"{peak_kilobytes / 1000:.0f}", peak_kilobytes < 1e5),
    )


def compare_darcy_with_gauss_newton(size: int = 64, seed_count: int = 3) -> None:
    """The baseline is given the weight that varinv inferred. A run is one forward, tangent or adjoint solve."""
    print_header(f"Darcy flow, {size}x{size} unknowns", "Runs", "Gauss-Newton-CG", "Ratio", "Coverage", "Errors")
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        model, truth = DarcyModel(size, size // 16), draw_log_permeability(size, rng)
        exact = model.evaluate(truth)
        data = exact + 0.01 * exact.std() * rng.standard_normal(exact.size)
        model.run_count = 0
        result = varinv.fit(
            model.evaluate, data, np.zeros(truth.size), jvp=model.jvp, vjp=model.vjp, shape=(size, size)
        )
        coverage = np.mean((result.lower.ravel() <= truth) & (truth <= result.upper.ravel()))
        varinv_runs, model.run_count = model.run_count, 0
        baseline = run_gauss_newton_cg(model, data, result.hyper["eta"].median)
        ratio = varinv_runs / model.run_count
        errors = [np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in (result.mean.ravel(), baseline)]
        print_row(
            varinv_runs,
            model.run_count,
            mark_if_missed(f"{ratio:.2f}", ratio <= 3),
            mark_if_missed(f"{coverage:.2f}", coverage >= 0.9),
            f"{errors[0]:.3f} and {errors[1]:.3f}",
        )

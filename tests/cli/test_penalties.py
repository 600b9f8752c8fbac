"""Sums of penalties with several inferred weights, against quadrature of the exact posterior and the sampler."""

from functools import cache

import numpy as np
import pytest
from problems import (
    generate_portable_noise,
    make_blur_matrix,
    make_blur_problem,
    make_bump,
    make_difference_matrix,
    make_midpoints,
)
from reference import Posterior, assert_moments, assert_same
from scipy import io, linalg, ndimage, sparse, special

SOLVERS = {
    "dense": {"engine": "dense"},
    "sparse": {"engine": "sparse"},
    "krylov": {"engine": "krylov"},
    "mcmc": {"method": "mcmc", "draws": 3000},
}
TOLERANCE = 0.15
LIMIT_MARGIN = 100
SHAPE = (6, 7)


def to_arguments(terms):
    return [f"--penalty={term}" for term in terms]


def solve(varinv, h, d, terms, **options):
    return varinv.run_json(
        "solve", varinv.write_data(d), *to_arguments(terms), matrix=h, **{"noise": "gaussian", **options}
    )


def compute_weight_limits(h, d, penalties, conditions):
    """Return the documented limits of each lambda, from the exact posterior under one common weight."""
    mean_squares = np.array([np.sum(penalty**2) / len(penalty) for penalty in penalties])
    stacked = np.vstack([penalty / np.sqrt(scale) for penalty, scale in zip(penalties, mean_squares, strict=True)])
    unpenalised = np.linalg.qr(h @ linalg.null_space(stacked))[0]
    standard_form = (h - unpenalised @ (unpenalised.T @ h)) @ np.linalg.pinv(stacked)
    max_eta = 1e4 * np.linalg.norm(standard_form, 2) ** 2
    pilot = Posterior(h, d, stacked, np.geomspace(1e-9, max_eta, 100), is_truncated=True)
    mean, sd = pilot.compute_moments(np.eye(h.shape[1]))
    solution_square = np.mean(mean**2 + sd**2)
    noise_variance = pilot.weight @ pilot.noise
    signal_to_noise = (d @ d - np.sum((unpenalised.T @ d) ** 2)) / noise_variance / len(mean)
    low = 1 / (LIMIT_MARGIN * solution_square * mean_squares)
    high = LIMIT_MARGIN * max(signal_to_noise, 1) * np.array(conditions) / (solution_square * mean_squares)
    return low, high, noise_variance


def integrate_posterior(h, d, penalties, conditions):
    """Return the mean and sd of x by the rectangle rule in log tau and each log eta, where eta = lambda / tau."""
    low, high, noise_variance = compute_weight_limits(h, d, penalties, conditions)
    tau = np.exp(np.linspace(-2, 2, 41)) / noise_variance
    axes = [np.exp(np.arange(np.log(low[k] / tau[-1]), np.log(high[k] / tau[0]), 0.5)) for k in range(2)]
    eta = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    prior_precision = np.tensordot(eta, [penalty.T @ penalty for penalty in penalties], 1)
    row_space = linalg.orth(np.vstack(penalties).T)
    precision = h.T @ h + prior_precision
    covariance = np.linalg.inv(precision)
    means = np.linalg.solve(precision, (h.T @ d)[None, :, None])[..., 0]
    objective = np.sum((d - means @ h.T) ** 2, axis=1)
    objective += sum(eta[:, k] * np.sum((means @ penalties[k].T) ** 2, axis=1) for k in range(2))
    log_det = np.linalg.slogdet(row_space.T @ prior_precision @ row_space)[1] - np.linalg.slogdet(precision)[1]
    tau_power = (len(d) - h.shape[1] + row_space.shape[1]) / 2
    log_density = log_det[:, None] / 2 + tau_power * np.log(tau) - objective[:, None] * tau / 2
    lambdas = eta[:, None, :] * tau[:, None]
    log_density[~np.all((lambdas >= low) & (lambdas <= high), axis=2)] = -np.inf
    probability = special.softmax(log_density)
    mean = probability.sum(axis=1) @ means
    variance = (probability @ (1 / tau)) @ np.einsum("kii->ki", covariance)
    return mean, np.sqrt(variance + probability.sum(axis=1) @ (means - mean) ** 2)


def build_axis_differences(shape, order=1):
    return [
        np.kron(make_difference_matrix(shape[0], order), np.eye(shape[1])),
        np.kron(np.eye(shape[0]), make_difference_matrix(shape[1], order)),
    ]


def create_anisotropic_problem():
    """The truth varies ten times as much along the second axis as along the first."""
    h = np.kron(make_blur_matrix(9, SHAPE[0], 0.12), make_blur_matrix(9, SHAPE[1], 0.1))
    truth = 0.1 * np.sin(5 * make_midpoints(SHAPE[0]))[:, None] + np.sin(7 * make_midpoints(SHAPE[1]))
    return h, h @ truth.ravel() + 0.02 * generate_portable_noise(len(h))


@cache
def create_case(name):
    """Return H, d, the terms, the other options and the exact moments."""
    if name == "anisotropic":
        h, d = create_anisotropic_problem()
        terms, options = ["diff1:1", "diff1:2"], {"shape": "6x7"}
        penalties, conditions = build_axis_differences(SHAPE), [(length / 1.5) ** 2 for length in SHAPE]
    else:
        h, d = make_blur_problem(24, noise=0.03)
        order = {"identity and diff2": 0, "diff1 and diff2": 1}[name]
        terms, options = name.split(" and "), {}
        penalties, conditions = (
            [make_difference_matrix(24, order), make_difference_matrix(24, 2)],
            [16.0 ** (2 * order), 16.0**4],
        )
    return h, d, terms, options, integrate_posterior(h, d, penalties, conditions)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", ["anisotropic", "identity and diff2", "diff1 and diff2"])
def test_two_weights_match_quadrature(varinv, case, solver):
    h, d, terms, options, expected = create_case(case)
    result = solve(varinv, h, d, terms, **options, **SOLVERS[solver])
    assert result.engine == SOLVERS[solver].get("engine", "dense")
    assert (result.prior, set(result.hyper)) == ("penalties", {"sigma", "lambda(1)", "lambda(2)"})
    assert_moments(result.mean, result.sd, expected, TOLERANCE)
    if case == "anisotropic":
        assert result.hyper["lambda(1)"].lower > 3 * result.hyper["lambda(2)"].upper


@pytest.mark.parametrize("engine", ["dense", "sparse", "krylov"])
def test_matrix_terms_match_quadrature(varinv, engine):
    h, d, _, options, expected = create_case("anisotropic")
    first, second = build_axis_differences(SHAPE)
    io.mmwrite(varinv.directory / "second.mtx", sparse.coo_matrix(second))
    result = solve(varinv, h, d, [varinv.write_file("first", first), "second.mtx"], engine=engine, **options)
    assert_moments(result.mean, result.sd, expected, TOLERANCE)


def build_line_differences(length, order, ends):
    identity = np.eye(length)
    if ends == "periodic":
        return np.linalg.matrix_power(np.roll(identity, 1, axis=1) - identity, order)
    if ends == "free" or (ends, order) == ("reflect", 1):
        return make_difference_matrix(length, order)
    padded = np.pad(identity, [(1, 1), (0, 0)], "edge" if ends == "reflect" else "constant")
    return np.diff(padded, order, axis=0)


@pytest.mark.parametrize("ends", ["free", "reflect", "periodic", "zero"])
def test_built_in_terms_equal_their_matrices(varinv, ends):
    """The built-in terms take the determinant from eigenvalues unless the ends are free, and matrices from a factor."""
    h, d = create_anisotropic_problem()
    lines = [[build_line_differences(length, order, ends) for length in SHAPE] for order in (1, 2)]
    first = np.kron(lines[0][0], np.eye(SHAPE[1]))
    second = np.vstack([np.kron(lines[1][0], np.eye(SHAPE[1])), np.kron(np.eye(SHAPE[0]), lines[1][1])])
    options = {"shape": "6x7", "method": "vb"}
    built_in = solve(varinv, h, d, ["diff1:1", "diff2"], ends=ends, **options)
    assert_same(
        solve(varinv, h, d, [varinv.write_file("first", first), varinv.write_file("second", second)], **options),
        built_in,
        0.02,
    )


@pytest.mark.parametrize("engine", ["dense", "sparse"])
@pytest.mark.parametrize("term", ["identity", "diff2", "matrix"])
def test_one_penalty_equals_prior(varinv, term, engine):
    h, d = make_blur_problem()
    term = varinv.write_file("penalty", 3 * make_difference_matrix(40, 1)) if term == "matrix" else term
    assert_same(
        solve(varinv, h, d, [term], engine=engine), varinv.solve(h, d, prior=term, noise="gaussian", engine=engine)
    )


@pytest.mark.parametrize("ends", ["free", "reflect", "periodic"])
def test_one_axis_penalty_has_its_rank_on_the_sparse_engine(varinv, ends):
    h, d = create_anisotropic_problem()
    options = {"shape": "6x7", "ends": ends}
    expected = solve(varinv, h, d, ["diff2:1"], engine="dense", **options)
    assert_same(solve(varinv, h, d, ["diff2:1"], engine="sparse", **options), expected, 0.02)


@pytest.mark.parametrize("solver", ["dense", "sparse", "krylov"])
def test_results_scale_with_the_units(varinv, solver):
    h, d = make_blur_problem(24, noise=0.03)
    data_scale, matrix_scale = 2.0**20, 2.0**-14
    terms = ["identity", "diff2"]
    original = solve(varinv, h, d, terms, **SOLVERS[solver])
    scaled = solve(varinv, matrix_scale * h, data_scale * d, terms, **SOLVERS[solver])
    ratio = data_scale / matrix_scale
    assert_moments(scaled.mean / ratio, scaled.sd / ratio, (original.mean, original.sd), 1e-3)
    for name in ("lambda(1)", "lambda(2)"):
        assert scaled.hyper[name].median * ratio**2 == pytest.approx(original.hyper[name].median, rel=1e-2)


@pytest.mark.parametrize("options", [{"nonneg": True}, {"noise": "t"}], ids=["nonneg", "t"])
def test_non_gaussian_models_match_the_sampler(varinv, options):
    h = make_blur_matrix(60, 20)
    d = h @ (make_bump(20) + 0.05) + 0.03 * generate_portable_noise(60)
    if "noise" in options:
        d[[7, 30, 41]] += [0.5, -0.4, 0.6]
    terms = ["identity", "diff2"]
    chains = solve(varinv, h, d, terms, **options, **SOLVERS["mcmc"])
    for engine in ("dense", "sparse", "krylov"):
        assert_same(solve(varinv, h, d, terms, engine=engine, **options), chains, TOLERANCE)


def test_krylov_converges_on_an_anisotropic_image(varinv):
    """With the right weights the transform is the exact inverse, so the sampled sds have no Monte Carlo error."""
    psf = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    rng = np.random.default_rng(0)
    truth = ndimage.gaussian_filter(rng.standard_normal((40, 48)), (8, 1))
    image = ndimage.convolve(truth / truth.std(), psf) + 0.05 * rng.standard_normal(truth.shape)
    arguments = "solve", varinv.write_data(image), *to_arguments(["diff1:1", "diff1:2"])
    result = varinv.run_json(*arguments, psf=psf, noise="gaussian", engine="krylov")
    assert result.hyper["lambda(1)"].lower > 10 * result.hyper["lambda(2)"].upper
    assert result.sd_error < 0.002
    assert np.sqrt(np.mean(((result.mean.ravel() - (truth / truth.std()).ravel()) / result.sd.ravel()) ** 2)) < 1.2


def test_expensive_factorisation_is_rejected(varinv):
    image = np.random.default_rng(0).standard_normal((300, 300))
    process = varinv.run(
        "solve", varinv.write_data(image), *to_arguments(["diff1", "diff2"]), psf=np.ones((3, 3)), ends="free"
    )
    assert process.returncode == 2
    assert "--ends reflect" in process.stderr


@pytest.mark.parametrize("engine", ["dense", "sparse"])
def test_data_without_signal_give_a_warning(varinv, engine):
    h, d = make_blur_problem(24, noise=0.03)
    noise = generate_portable_noise(60)
    result = solve(varinv, h, noise, ["identity", "diff2"], engine=engine)
    assert result.has_warning("no signal")
    expected = integrate_posterior(h, noise, [np.eye(24), make_difference_matrix(24, 2)], [1, 16.0**4])
    assert_moments(result.mean, result.sd, expected, TOLERANCE)
    assert not solve(varinv, h, d, ["identity", "diff2"], engine=engine).warnings


def test_summary_and_draws_name_the_weights(varinv):
    h, d = make_blur_problem(12, noise=0.03)
    terms = to_arguments(["identity", "diff2"])
    process = varinv.run("solve", varinv.write_data(d), *terms, matrix=h, noise="gaussian", method="mcmc", out="out")
    assert "lambda(k) weighs" in process.stdout
    assert "eta" not in process.stdout.split()
    draws = min((varinv.directory / "out").rglob("*-1.csv")).read_text()
    header = next(line for line in draws.splitlines() if not line.startswith("#"))
    assert len([name for name in header.split(",") if "lambda" in name]) == 2


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        (["diff1:0", "diff1:1"], {}, "axes count from 1"),
        (["diff1:3", "diff1:1"], {"shape": "5x8"}, "the unknowns have 2"),
        (["diff1:2", "identity"], {}, "--shape"),
        (["diff1:1.5"], {"shape": "5x8"}, "axes count from 1"),
        (["identity:1"], {}, "--penalty takes"),
        (["tv", "identity"], {}, "--penalty takes"),
        (["diff1:1", "diff1:2"], {"shape": "1x40"}, "penalty 1 is zero"),
        (["missing.csv", "identity"], {}, "No such file"),
        (["identity", np.eye(7)], {}, "penalty 2 has 7 columns"),
        (["identity", np.zeros((3, 40))], {}, "penalty 2 is zero"),
        (["identity"] * 5, {}, "at most 4 times"),
        (["identity", "diff2"], {"prior": "diff1"}, "not both"),
        (["identity", "diff2"], {"lambda_": 1}, "--lambda"),
        (["identity", "diff2"], {"eta": 1}, "--eta"),
        (["identity", "diff2"], {"method": "map"}, "refined, vb or mcmc"),
        (["identity", "diff2"], {"method": "tikhonov"}, "refined, vb or mcmc"),
    ],
)
def test_invalid_input_is_rejected(varinv, terms, options, message):
    h, d = make_blur_problem()
    terms = [term if isinstance(term, str) else varinv.write_file("term", term) for term in terms]
    process = varinv.run("solve", varinv.write_data(d), *to_arguments(terms), matrix=h, **options)
    assert process.returncode == 2
    assert message in process.stderr

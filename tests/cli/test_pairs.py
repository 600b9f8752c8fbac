"""Every pair of options: rejected with a message that names one of them, or supported, as option_pairs.toml states."""

import itertools
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from problems import (
    generate_portable_noise,
    make_blur_matrix,
    make_bump,
    make_difference_matrix,
    make_midpoints,
)

EXPECTATIONS = tomllib.loads(Path(__file__).with_name("option_pairs.toml").read_text())

# A setting is an option followed by the options that it requires. Vertical bars separate the settings.
COMMON_SETTINGS = """
--where t>0.1 | --by g | --decimal point | --prior identity | --prior diff1 | --prior tv | --prior sparse
| --prior none | --prior-mean 0.2 | --nonneg | --no-nonneg | --lower -0.1 | --upper 2 | --noise gaussian | --noise t
| --noise skew-normal | --noise skew-t | --correlation none | --correlation ar1 | --correlation C.npy
| --scale-model exp:t | --method vb | --method vb-point | --method map | --method tikhonov | --method lsq
| --method mcmc | --rule lcurve --method tikhonov | --rule discrepancy --method tikhonov --sigma 0.02 | --sigma 0.02
| --eta 0.01 | --lambda 5 | --nu 4 | --alpha 2 | --centre mean | --nu-min 2 | --nu-rate 0.5 | --profile-nu --noise t
| --lambda-prior 2,1 | --tau-prior 2,0.001 | --preset published | --adapt 1 | --start-eta 0.1 --method vb
| --max-iter 300 | --tol 1e-6 | --check | --draws 200 | --chains 2 | --engine lowrank | --engine dense
| --engine sparse | --engine krylov | --threads 2 | --seed 3 | --level 0.8 | --out out"""
SOLVE_SETTINGS = """
--prior diff2 | --prior L.npy | --ends zero | --ends periodic | --grid 0:1:12 | --grid log:1:100:12 | --shape 3x4
| --extra t | --area 1:2 | --functional F.npy | --mask M.npy
| --boundary zero --psf P.npy | --engine fourier --psf P.npy
| --columns t=t,d=d,noise-group=g | --columns t=t,d=d,sigma=s | --columns t=t,d=d,sigma=s --trust-sigma
| --columns t=t --each | --kernel decay | --kernel recovery | --psf P.npy"""
FIT_SETTINGS = """
--bounds b=0:9 | --param-prior b=gamma(4,2) | --log-errors | --derive half=0.7/b | --predict t=0:1:3"""
SETTINGS = {"solve": f"{COMMON_SETTINGS} | {SOLVE_SETTINGS}", "fit": f"{COMMON_SETTINGS} | {FIT_SETTINGS}"}
BASE_OPTIONS = {
    "solve": {"--matrix": "H.npy", "--columns": "t=t,d=d"},
    "fit": {"--model": "y~a*exp(-b*t)", "--start": "a=1,b=1"},
}


def parse_setting(setting):
    """Return a setting's options and their values. A flag has the value ''."""
    return dict(re.findall(r"(--\S+)(?: (?!--)(\S+))?", setting))


def list_pairs(command):
    """Return the pairs of the command's settings that have no option in common."""
    settings = [setting.strip() for setting in SETTINGS[command].split("|")]
    pairs = itertools.combinations(settings, 2)
    return [(a, b) for a, b in pairs if parse_setting(a).keys().isdisjoint(parse_setting(b))]


def get_listed_pairs(command, outcome):
    return {frozenset((a, b)) for a, others in EXPECTATIONS[command][outcome].items() for b in others}


def write_input_files(varinv):
    t = make_midpoints(40)
    noise = 0.02 * generate_portable_noise(40)
    signals = {
        "blur": make_blur_matrix(40, 12, 0.08) @ make_bump(12),
        "decay": np.exp(-5 * t),
        "recovery": 1 - 2 * np.exp(-5 * t),
    }
    for name, signal in signals.items():
        d = signal + noise
        table = np.column_stack([t, d, np.exp(-2 * t + noise), 1 + t, np.arange(40) % 2])
        np.savetxt(varinv.directory / f"{name}.csv", table, delimiter=",", header="t,d,y,s,g")
        np.savetxt(varinv.directory / f"{name}-sets.csv", np.column_stack([t, d, d]), delimiter=",", header="t,d,e")
    np.savetxt(varinv.directory / "column.csv", signals["blur"] + noise, header="d")
    arrays = {
        "H": make_blur_matrix(40, 12, 0.08),
        "L": make_difference_matrix(12, 1),
        "F": np.ones((1, 12)),
        "P": [0.2, 0.6, 0.2],
        "C": np.eye(40) + 0.1,
        "M": 1.0 * (np.arange(40) == 5),
    }
    for name, array in arrays.items():
        varinv.write_file(name, array)


def is_option_named(message, options):
    """Return whether a word of the message starts as a word of the options does, in its first five letters."""
    tokens = re.findall("[a-z]{2,}", " ".join(itertools.chain(*options.items())).replace(".npy", ""))
    return any(re.search(rf"\b{token[:5]}", message.lower()) for token in tokens)


def run_pair(varinv, command, pair):
    """Return 'supported', 'not_converged', 'rejected', or the description of a fault."""
    pair_options = parse_setting(pair[0]) | parse_setting(pair[1])
    options = BASE_OPTIONS[command] | pair_options
    if "--kernel" in options or "--psf" in options:
        del options["--matrix"]
    data_file = options.get("--kernel", "blur") + ("-sets.csv" if "--each" in options else ".csv")
    # --mask is supported only for data of one column.
    if "--mask" in options and pair_options.keys().isdisjoint(["--columns", "--where", "--by", "--kernel"]):
        data_file = "column.csv"
        del options["--columns"]
    is_sampled = "--check" in options or options.get("--method") == "mcmc"
    if command == "solve" and is_sampled and "--prior" not in options:
        # The default prior's chains take seconds to converge, so they are cut short, and a single penalty's are not.
        outcome = run_options(varinv, command, data_file, options | {"--max-iter": "10"}, pair_options)
        if outcome not in ("supported", "not_converged"):
            return outcome
        options["--prior"] = "diff2" if "--kernel" in options or "--grid" in options else "identity"
    return run_options(varinv, command, data_file, options, pair_options)


def run_options(varinv, command, data_file, options, pair_options):
    arguments = [f"{name}={value}" if value else name for name, value in options.items()]
    process = varinv.run(command, data_file, "--json", *arguments)
    if process.returncode == 2:
        return "rejected" if is_option_named(process.stderr, pair_options) else f"no option named: {process.stderr}"
    if process.returncode not in (0, 3):
        return f"exit status {process.returncode}: {process.stderr}"
    results = json.loads(process.stdout)
    for result in results if isinstance(results, list) else [results]:
        if None in result["mean"]:
            return "a mean is null"
        if not result["warnings"] and (not result["converged"] or None in result["sd"]):
            return "not converged or an sd is null, without a warning"
    return "supported" if process.returncode == 0 else "not_converged"


@pytest.mark.parametrize("command", SETTINGS)
def test_pairs_have_their_listed_outcomes(varinv, command):
    write_input_files(varinv)
    pairs = list_pairs(command)
    rejected = get_listed_pairs(command, "rejected")
    not_converged = get_listed_pairs(command, "not_converged")
    assert (rejected | not_converged) - set(map(frozenset, pairs)) == set()

    failures = []
    for pair in pairs:
        expected = ["rejected"] if frozenset(pair) in rejected else ["supported"]
        if frozenset(pair) in not_converged:
            expected.append("not_converged")
        actual = run_pair(varinv, command, pair)
        if actual not in expected:
            failures.append(f"{pair}: expected {' or '.join(expected)}, actual {actual}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(("name", "value"), [("boundary", "zero"), ("engine", "fourier")])
def test_convolution_option_is_rejected_with_a_matrix(varinv, name, value):
    assert name in varinv.get_input_error(make_blur_matrix(40, 5), generate_portable_noise(40), **{name: value})


def test_scale_model_with_noise_groups(varinv):
    t = make_midpoints(600)
    h = make_blur_matrix(600, 12, 0.08)
    group = np.arange(600) % 2
    d = h @ make_bump(12) + 0.01 * (1 + 2 * group) * np.exp(2 * t) * generate_portable_noise(600)
    hyper = varinv.solve(h, np.column_stack([t, d, group]), columns="t=1,d=2,noise-group=3", scale_model="exp:t").hyper
    sigma_ratio = hyper["sigma(1)"].median / hyper["sigma(0)"].median
    assert (hyper.gamma.median, sigma_ratio) == pytest.approx((2, 3), rel=0.15)


@pytest.mark.parametrize(
    "options", [{"prior": "none", "eta": 1}, {"ends": "zero"}, {"method": "lsq", "preset": "published"}]
)
def test_option_without_effect_gives_a_warning(varinv, options):
    assert varinv.solve(make_blur_matrix(40, 5), generate_portable_noise(40), **options).has_warning("no effect")

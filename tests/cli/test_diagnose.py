"""Convergence diagnostics against ArviZ and R's coda and loo, and the chain file formats."""

import ctypes
import json

import numpy as np
import pytest
from problems import ROOT
from scipy import integrate, signal

ORACLES = ROOT / "tests" / "oracles"
REFERENCES = json.loads((ORACLES / "references.json").read_text())
CHAIN_FILES = sorted(ORACLES.glob("chain-*.csv"))


def format_table(rows, header=None, separator=","):
    lines = [separator.join(map(str, row)) for row in rows]
    return "\n".join([header, *lines] if header else lines) + "\n"


def run_diagnose(varinv, *files):
    process = varinv.run("diagnose", *files, json=True)
    assert process.returncode in (0, 3), process.stderr
    result = json.loads(process.stdout)
    assert result["converged"] == (process.returncode == 0)
    return result["diagnostics"]["variables"], result["warnings"]


def diagnose_series(varinv, series):
    return run_diagnose(varinv, varinv.write_file("draws", series))[0]["c1"]


@pytest.mark.parametrize("name", REFERENCES["variables"])
def test_diagnostics_match_arviz_and_coda(varinv, name):
    actual = run_diagnose(varinv, *CHAIN_FILES)[0][name]
    expected = REFERENCES["variables"][name]
    for key in ("r_hat", "bulk_ess", "tail_ess", "autocorrelation"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-8, abs=1e-12), key
    assert actual["spectral_ess"] == pytest.approx(sum(chain["spectral_ess"] for chain in expected["chains"]), rel=1e-8)
    for chain_diagnostics, coda in zip(actual["chains"], expected["chains"], strict=True):
        for key, value in coda.items():
            if value is None:
                assert not chain_diagnostics[key]
            else:
                assert chain_diagnostics[key] == pytest.approx(value, rel=1e-8, abs=1e-8 * (key == "p_value")), key


class Array(ctypes.Structure):
    _fields_ = [
        ("values", ctypes.c_void_p),
        *((name, ctypes.c_size_t) for name in ("rows", "cols", "row_stride", "col_stride")),
    ]


def test_predictive_scores_match_loo(library):
    terms = np.loadtxt(ORACLES / "log-likelihood.csv", delimiter=",", skiprows=1)
    assert min(k for *_, k in REFERENCES["scores"]) < 0.3
    assert max(k for *_, k in REFERENCES["scores"]) > 1
    for column, expected in zip(terms.T, REFERENCES["scores"], strict=True):
        score = (ctypes.c_double * 4)()
        assert library.vi_score_draws(Array(column.ctypes.data, len(column), 1, terms.shape[1], 1), score, None) == 0
        assert list(score) == pytest.approx(expected, rel=1e-8)


def compute_cramer_von_mises_tail(statistic):
    """Smirnov's integral for the Cramer-von Mises distribution, which is independent of the Bessel series."""

    def compute_term(k):
        def compute_integrand(angle):
            root = (2 * k - 0.5 - np.cos(angle) / 2) * np.pi
            return np.exp(-statistic * root**2 / 2) * np.sin(angle) / np.sqrt(-root * np.sin(root))

        return (-1) ** (k + 1) * integrate.quad(compute_integrand, 0, np.pi)[0]

    return sum(compute_term(k) for k in range(1, 20))


@pytest.mark.parametrize("step", [0.35, 0.45, 1.5, 5])
def test_step_change_fails_the_stationarity_test(varinv, step):
    """coda passes such chains: its truncated series gives a p-value above 0.05 for a statistic above 30."""
    noise = np.random.default_rng(3).standard_normal(1000)
    series = noise + step * (np.arange(1000) < 499) * 8
    second_half = diagnose_series(varinv, series[499:])
    spectral_density = 501 * second_half["sd"] ** 2 / second_half["spectral_ess"]
    centred_tail = series[400:] - series[400:].mean()
    statistic = np.sum(np.cumsum(centred_tail) ** 2) / (600**2 * spectral_density)
    chain_tests = diagnose_series(varinv, series)["chains"][0]
    assert statistic > 25
    assert not chain_tests["stationary"]
    assert chain_tests["p_value"] < 1e-12


@pytest.mark.parametrize("step", [0.6, 0.8, 1])
def test_small_p_values_match_smirnov_integral(varinv, step):
    series = np.random.default_rng(3).standard_normal(1000) + step * (np.arange(1000) < 499)
    second_half = diagnose_series(varinv, series[499:])
    centred_tail = series[400:] - series[400:].mean()
    statistic = (
        np.sum(np.cumsum(centred_tail) ** 2) * second_half["spectral_ess"] / (600**2 * 501 * second_half["sd"] ** 2)
    )
    assert diagnose_series(varinv, series)["chains"][0]["p_value"] == pytest.approx(
        compute_cramer_von_mises_tail(statistic), rel=1e-6, abs=1e-14
    )


@pytest.mark.parametrize("unit", [1e-9, 1e-200, 1e200])
def test_scale_invariance(varinv, unit):
    """coda gives white noise of sd 1e-9 an effective sample size of 0."""
    series = np.random.default_rng(0).standard_normal(1000)
    baseline = diagnose_series(varinv, series)
    scaled = diagnose_series(varinv, unit * series)
    assert 800 < baseline["spectral_ess"] < 1200
    assert scaled["sd"] == pytest.approx(unit * baseline["sd"])
    for key in ("r_hat", "bulk_ess", "tail_ess", "spectral_ess"):
        assert scaled[key] == pytest.approx(baseline[key], rel=1e-3 if key == "r_hat" else 1e-9)
    assert scaled["chains"][0]["geweke"] == pytest.approx(baseline["chains"][0]["geweke"])


def test_ar1_effective_sample_size_matches_closed_form(varinv):
    diagnostics = diagnose_series(
        varinv, signal.lfilter([1], [1, -0.99], np.random.default_rng(1).standard_normal(1_000_000))
    )
    assert [diagnostics["bulk_ess"], diagnostics["spectral_ess"]] == pytest.approx([1e6 * 0.01 / 1.99] * 2, rel=0.15)


@pytest.fixture
def chains():
    return np.random.default_rng(5).standard_normal((2, 600, 2)).round(5)


@pytest.fixture
def expected_variables(varinv, chains):
    return run_diagnose(
        varinv, *(varinv.write_file(f"plain{k}.csv", format_table(c, "mu,theta.1")) for k, c in enumerate(chains))
    )[0]


@pytest.mark.parametrize("warm_up", [0, 300])
def test_cmdstan_files_are_read(varinv, chains, expected_variables, warm_up):
    files = []
    for k, chain in enumerate(chains):
        rows = [(0.9, 0.5, int(i == 3), *row) for i, row in enumerate(chain)]
        text = (
            "# stan_version_major = 2\n# method = sample (Default)\n#     num_samples = 600\n"
            + format_table(
                [(0.1, 1, 1, 50 + i % 3, 70) for i in range(warm_up)], "accept_stat__,stepsize__,divergent__,mu,theta.1"
            )
            + "# Adaptation terminated\n# Step size = 0.5\n# Elements of inverse mass matrix:\n"
            + "# 1.1, 0.9\n" * 250
            + format_table(rows)
            + "# \n#  Elapsed Time: 0.01 seconds (Warm-up)\n#                0.02 seconds (Sampling)\n"
        )
        files.append(varinv.write_file(f"output_{k}.csv", text))
    variables, warnings = run_diagnose(varinv, *files)
    assert variables == expected_variables
    assert warnings == ["2 of the transitions diverged, so the draws may be biased"]


def test_chain_column_splits_one_file(varinv, chains, expected_variables):
    rows = [(f'"{2 * i + k + 1}"', *chains[k, i], k + 1, i + 1) for i in range(600) for k in range(2)]
    assert (
        run_diagnose(
            varinv, varinv.write_file("all.csv", format_table(rows, '"","mu","theta.1",".chain",".iteration"'))
        )[0]
        == expected_variables
    )


def test_columns_are_matched_by_name_in_any_dialect(varinv, chains, expected_variables):
    first = varinv.write_file("a.csv", format_table(chains[0], "mu,theta.1"))
    second = varinv.write_file(
        "b.csv", "Run 2\r\n" + format_table(chains[1][:, ::-1], "THETA_1;Mu", ";").replace(".", ",").replace("_", ".")
    )
    assert run_diagnose(varinv, first, second)[0] == expected_variables


def test_chains_are_truncated_to_the_shortest(varinv, chains, expected_variables):
    files = [
        varinv.write_file(f"{k}.csv", format_table([*[(9, 9)] * 50 * k, *c], "mu,theta.1"))
        for k, c in enumerate(chains)
    ]
    variables, warnings = run_diagnose(varinv, *files)
    assert variables == expected_variables
    assert "last 600" in warnings[0]


def test_constant_missing_and_formula_named_columns(varinv, chains):
    rows = [(a, 2, "nan" if i == 5 else b) for i, (a, b) in enumerate(chains[0])]
    name = varinv.write_file("columns.csv", format_table(rows, "=1+1,fixed,has_nan"))
    variables, warnings = run_diagnose(varinv, name)
    assert list(variables) == ["=1+1", "fixed"]
    assert variables["fixed"]["r_hat"] is None
    assert "has_nan" in warnings[0]
    assert varinv.run("diagnose", name, csv=True).stdout.splitlines()[1].startswith('"\'=1+1",')
    assert "Geweke" in varinv.run("diagnose", name, out="saved").stdout
    assert sorted(path.name for path in (varinv.directory / "saved").glob("*.*")) == [
        "diagnostics.csv",
        "report.html",
        "summary.json",
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "name a data file"),
        ([format_table([(1.5, 2.5)] * 5, "a,b")], "5 draws"),
        ([format_table([(1.5, 2.5)] * 20, "a,b"), format_table([(1.5, 2.5)] * 20, "a,c")], "no column 'b'"),
        ([format_table([(1.5, 2.5)] * 20, "a,b"), format_table([(1.5,)] * 20, "a")], "same columns"),
        ([format_table([(i,) for i in range(20)], "iteration")], "no column of draws"),
    ],
)
def test_invalid_files_are_rejected(varinv, texts, message):
    process = varinv.run("diagnose", *(varinv.write_file(f"{k}.csv", text) for k, text in enumerate(texts)))
    assert process.returncode == 2
    assert message in process.stderr

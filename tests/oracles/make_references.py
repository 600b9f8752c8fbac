"""Writes the stored chains, and their diagnostics from ArviZ and R's coda and loo.

Run it in this directory. It needs NumPy, ArviZ, and R with coda and loo.
"""

import json
import subprocess
from pathlib import Path

import arviz
import numpy as np

R_PROGRAM = """
options(digits = 17)
show <- function(...) cat(format(c(...), digits = 17), "\\n")
chains <- lapply(commandArgs(TRUE), function(path) coda::mcmc(read.csv(path)))
for (j in seq_len(ncol(chains[[1]]))) {
  each <- lapply(chains, function(chain) chain[, j])
  show(coda::autocorr.diag(coda::mcmc.list(each), lags = 0:50, relative = FALSE))
  for (x in each) show(coda::geweke.diag(x)$z, coda::effectiveSize(x), unclass(coda::heidel.diag(x)))
}
terms <- as.matrix(read.csv("log-likelihood.csv"))
waic <- suppressWarnings(loo::waic(terms))$pointwise
loo <- suppressWarnings(loo::loo(terms, r_eff = rep(1, ncol(terms))))
for (i in seq_len(ncol(terms)))
  show(waic[i, 1] + waic[i, 2], waic[i, 1], loo$pointwise[i, 1], loo$diagnostics$pareto_k[i])
cat(format(packageVersion("coda")), format(packageVersion("loo")), "\\n")
"""
CHAIN_TESTS = ["geweke", "spectral_ess", "stationary", "start", "p_value", "precise", "mean", "half_width"]
DRAW_COUNT = 777
CHAIN_COUNT = 3


def simulate_ar1(rng, rho):
    x = rng.standard_normal(DRAW_COUNT)
    for i in range(1, DRAW_COUNT):
        x[i] = rho * x[i - 1] + np.sqrt(1 - rho**2) * x[i]
    return x


def simulate_chain(rng, chain_index):
    return {
        "white": 5 + rng.standard_normal(DRAW_COUNT),
        "sticky": simulate_ar1(rng, 0.9),
        "stuck": simulate_ar1(rng, 0.999),
        "alternating": simulate_ar1(rng, -0.6),
        "heavy": rng.standard_cauchy(DRAW_COUNT),
        "counts": rng.poisson(2, DRAW_COUNT),
        "shifted": chain_index + simulate_ar1(rng, 0.5),
        "spread": (1 + 2 * chain_index) * rng.standard_normal(DRAW_COUNT),
        "settling": 2 * np.exp(-np.arange(DRAW_COUNT) / 60) + rng.standard_normal(DRAW_COUNT),
    }


def save_columns(name, columns):
    np.savetxt(name, np.column_stack(list(columns.values())), "%.6g", ",", header=",".join(columns), comments="")


def main():
    rng = np.random.default_rng(0)
    files = [f"chain-{k + 1}.csv" for k in range(CHAIN_COUNT)]
    for chain_index, name in enumerate(files):
        save_columns(name, simulate_chain(rng, chain_index))
    sds = [0.05, 0.3, 0.6, 1, 1.5]
    save_columns(
        "log-likelihood.csv",
        {f"y{k}": -((k / 2 + s * rng.standard_normal(1000)) ** 2) / 2 for k, s in enumerate(sds)},
    )
    lines = subprocess.run(
        ["Rscript", "-", *files], input=R_PROGRAM, text=True, capture_output=True, check=True
    ).stdout.splitlines()
    rows = iter([None if token == "NA" else float(token) for token in line.split()] for line in lines[:-1])
    tables = [np.genfromtxt(name, delimiter=",", names=True) for name in files]
    variables = {}
    for name in tables[0].dtype.names:
        draws = np.array([table[name] for table in tables])
        variables[name] = {
            "r_hat": float(arviz.rhat(draws)),
            "bulk_ess": float(arviz.ess(draws, method="bulk")),
            "tail_ess": float(arviz.ess(draws, method="tail")),
            "autocorrelation": next(rows),
            "chains": [dict(zip(CHAIN_TESTS, next(rows), strict=True)) for _ in files],
        }
    versions = dict(zip(["arviz", "coda", "loo"], [arviz.__version__, *lines[-1].split()], strict=True))
    Path("references.json").write_text(
        json.dumps({"versions": versions, "variables": variables, "scores": list(rows)}) + "\n"
    )


if __name__ == "__main__":
    main()

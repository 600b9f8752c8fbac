"""Fits a von Bertalanffy growth curve to lengths at age, first from a formula and then from a function."""

import numpy as np
import varinv
from numpy.typing import NDArray


def predict_length(age: NDArray[np.float64], max_length: float, rate: float) -> NDArray[np.float64]:
    return np.asarray(max_length * (1 - np.exp(-rate * age)))


rng = np.random.default_rng(2)
age = rng.uniform(0.5, 12, 150)
table = {"age": age, "cm": predict_length(age, max_length=40, rate=0.3) + rng.standard_t(3, age.size)}
start = {"max_length": 30, "rate": 0.5}

formula_result = varinv.fit("cm ~ max_length*(1-exp(-rate*age))", table, start)
function_result = varinv.fit(predict_length, table, start, columns="d=cm")
for result in (formula_result, function_result):
    estimates = [f"{name} = {summary.mean:.4g} ± {summary.sd:.2g}" for name, summary in result.params.items()]
    print(result.noise, *estimates, sep="; ")

"""The scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ._commands import solve
from ._library import Array


class Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Bayesian linear regression that infers its own weight, and allows for outliers.

    `prior`, `noise`, `method` and `nonneg` are as in `varinv.solve`, and `options` holds any of its others. The
    intercept is not penalised. A fit sets `coef_`, `coef_sd_`, `intercept_`, `covariance_` (with the intercept last),
    `noise_`, `hyper_` and `outliers_`.
    """

    def __init__(
        self,
        *,
        prior: Any = "identity",
        noise: str = "auto",
        method: str = "refined",
        nonneg: bool = False,
        fit_intercept: bool = True,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.prior, self.noise, self.method, self.nonneg = prior, noise, method, nonneg
        self.fit_intercept, self.options = fit_intercept, options

    def fit(self, X: Any, y: Any) -> "Regressor":
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2 + self.fit_intercept)
        solve_options: dict[str, Any] = {
            "prior": self.prior,
            "noise": self.noise,
            "method": self.method,
            "nonneg": self.nonneg,
        }
        solve_options["correlation"] = "none"  # Samples have no order.
        if (self.options or {}).get("penalties") and isinstance(self.prior, str) and self.prior == "identity":
            del solve_options["prior"]  # The penalties replace the default.
        solve_options |= self.options or {}
        result = solve(X, y, extra="1" if self.fit_intercept else None, **solve_options)
        self.coef_, self.coef_sd_, self.covariance_ = result.mean, result.sd, result.cov(extras=True)
        self.intercept_ = result.derived["extra1"].mean if self.fit_intercept else 0.0
        self.intercept_ += solve_options.get("background") or 0.0
        self.noise_, self.hyper_, self.outliers_ = result.noise, result.hyper, result.outliers
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The sd combines the posterior sd of the fitted value with the noise scale sigma, or the Poisson sd."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        mean: Array = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        rows = np.pad(X, ((0, 0), (0, len(self.covariance_) - len(self.coef_))), constant_values=1)
        noise_variance: Array | float = self.hyper_["sigma"].mean ** 2
        if self.noise_ == "poisson":
            options = self.options or {}
            noise_variance = (options.get("gain") or 1) * np.maximum(mean, 0) + (options.get("read_noise") or 0) ** 2
        return mean, np.sqrt(np.sum(rows @ self.covariance_ * rows, axis=1) + noise_variance)

"""Steady Darcy flow on the unit square, -div(exp(x) grad u) = 1, with its tangent and adjoint models."""

import numpy as np
from harness import Array
from scipy import ndimage, sparse
from scipy.sparse import linalg


class DarcyModel:
    """Finite volumes with u = 0 on the boundary. The data are u at a regular grid of cells."""

    def __init__(self, size: int, sensor_spacing: int) -> None:
        self.size, self.run_count = size, 0
        identity = sparse.identity(size)
        difference = sparse.diags([1.0, -1.0], [0, -1], (size + 1, size))
        self.gradient = sparse.vstack([sparse.kron(difference, identity), sparse.kron(identity, difference)]).tocsr()
        neighbours = abs(self.gradient)
        self.average = sparse.diags(1 / np.ravel(neighbours.sum(1))) @ neighbours
        sensors = np.s_[sensor_spacing // 2 :: sensor_spacing]
        self.sensors = np.arange(size * size).reshape(size, size)[sensors, sensors].ravel()
        self.x: Array = np.empty(0)

    def update_state(self, x: Array) -> None:
        if np.array_equal(x, self.x):
            return
        conductance = np.exp(self.average @ x)
        self.factor = linalg.splu((self.gradient.T @ sparse.diags(conductance) @ self.gradient).tocsc())
        self.pressure = self.factor.solve(np.full(x.size, 1 / x.size))
        self.flux, self.x = conductance * (self.gradient @ self.pressure), x.copy()

    def evaluate(self, x: Array) -> Array:
        self.run_count += 1
        self.update_state(x)
        return np.asarray(self.pressure[self.sensors])

    def jvp(self, x: Array, v: Array) -> Array:
        self.run_count += 1
        self.update_state(x)
        return np.asarray(-self.factor.solve(self.gradient.T @ (self.flux * (self.average @ v)))[self.sensors])

    def vjp(self, x: Array, w: Array) -> Array:
        self.run_count += 1
        self.update_state(x)
        adjoint = self.factor.solve(np.bincount(self.sensors, w, x.size))
        return np.asarray(-self.average.T @ (self.flux * (self.gradient @ adjoint)))


def draw_log_permeability(size: int, rng: np.random.Generator) -> Array:
    field = ndimage.gaussian_filter(rng.standard_normal((size, size)), size / 12)
    return np.asarray(0.7 * field.ravel() / field.std())


def run_gauss_newton_cg(model: DarcyModel, data: Array, eta: float) -> Array:
    """Inexact Gauss-Newton for |d - K(x)|^2 + eta |grad x|^2, with CG preconditioned by the prior."""
    difference = sparse.diags([-1.0, 1.0], [0, 1], (model.size - 1, model.size))
    laplacian = eta * sparse.kronsum(difference.T @ difference, difference.T @ difference).tocsc()
    shape = laplacian.shape
    preconditioner = linalg.LinearOperator(shape, linalg.splu(laplacian + 1e-4 * eta * sparse.identity(shape[0])).solve)
    x = np.zeros(shape[0])
    residual = data - model.evaluate(x)
    for _ in range(50):
        objective = residual @ residual + x @ laplacian @ x
        descent = model.vjp(x, residual) - laplacian @ x
        hessian = linalg.LinearOperator(
            shape, lambda v, x=x: model.vjp(x, model.jvp(x, v)) + laplacian @ v, dtype=float
        )
        step = linalg.cg(hessian, descent, rtol=0.1, M=preconditioner)[0]
        for length in 0.5 ** np.arange(20):
            trial = x + length * step
            residual = data - model.evaluate(trial)
            if residual @ residual + trial @ laplacian @ trial < objective:
                break
        x = trial
        if descent @ step < objective / len(data):  # One noise variance.
            break
    return x

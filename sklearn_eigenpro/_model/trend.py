"""The part of the model that alpha does not penalize."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from .._additive import AdditiveFunction
from .._arrays import Array, DType, HostArray, Index, InputMatrix
from .._operator import Operator, Projection
from ..backends import NumpyBackend, Pairing, Points, move_to_host
from ..kernels import DistanceKernel, FormulaKernel, Kernel, Linear
from .polynomial import PolynomialBasis

_SPAN_SAMPLE_SIZE, _PRIOR_SAMPLE_SIZE = 200, 100
_PRIOR_VARIANCE = 1000  # times the kernel's diagonal, which is nearly a flat prior


@dataclass(frozen=True, eq=False)
class Trend:
    """A constant or a polynomial, plus any additive effects.

    Unless ``is_joint``, it is fitted to the targets first, and the kernel to the rest.
    """

    coef: HostArray
    """Of shape (n_terms, n_outputs)."""
    is_joint: bool = False
    """Whether it is solved for together with the dual coefficients, as in Ridge."""
    additive: AdditiveFunction | None = None
    error_draws: AdditiveFunction | None = None
    """Its outputs' squares sum to the additive part's variance, over the signal's."""
    is_logistic: bool = False
    """Whether the model's values are log-odds, instead of estimates of the targets."""
    polynomial: PolynomialBasis | None = None
    """The basis that ``trend`` or a spline kernel asks for. None is the intercept."""

    @classmethod
    def from_targets(
        cls, y: HostArray, weights: HostArray, fit_intercept: bool
    ) -> Trend:
        """Return the weighted least-squares fit, or 0 without ``fit_intercept``."""
        # Relative to y[0], so that constant targets leave residuals of exactly 0.
        return cls(
            y[:1] + weights / weights.sum() @ (y - y[0]) if fit_intercept else 0 * y[:1]
        )

    @classmethod
    def from_polynomial(
        cls, polynomial: PolynomialBasis, X: HostArray, y: HostArray, weights: HostArray
    ) -> Trend:
        """Return the weighted least-squares fit, as the start of a joint fit."""
        dual_basis = Projection.from_basis(
            polynomial(X), weights, NumpyBackend()
        ).dual_basis
        coef = dual_basis.T @ (y - y[0])
        coef[0] += y[0]
        return cls(coef, is_joint=True, polynomial=polynomial)

    @property
    def intercept(self) -> HostArray:
        return np.asarray(self.coef[0])

    def compute_basis(self, X: InputMatrix, indices: Index) -> HostArray:
        """Return the basis at ``X[indices]``, of shape (n_samples, n_terms)."""
        return (
            self.polynomial(X[indices])
            if self.polynomial
            else np.ones((len(indices), 1))
        )

    def evaluate(self, X: InputMatrix) -> HostArray:
        """Return values that broadcast to shape (n_samples, n_outputs)."""
        if len(self.coef) > 1 and self.polynomial:
            return self.polynomial(move_to_host(X)) @ self.coef
        if self.additive is None:
            return self.coef
        return self.coef + self.additive(move_to_host(X))

    def compute_gradients(self, X: Array, output: int) -> HostArray | None:
        """Return one output's gradient at each sample, or None for a constant."""
        if self.polynomial:
            return self.polynomial.pull_back(move_to_host(X), self.coef[:, output])
        if self.additive:
            return self.additive.pull_back(
                move_to_host(X), np.eye(self.coef.shape[1])[output]
            )
        return None

    def estimate_targets(self, values: Array) -> Array:
        """Convert the model's values to the scale of the targets or the class codes."""
        return np.tanh(values / 2) if self.is_logistic else values

    def add_coef(self, change: HostArray | float) -> Trend:
        return replace(self, coef=self.coef + change)

    def needs_joint_fit(
        self, kernel: Kernel, operator: Operator, X: InputMatrix, indices: Index
    ) -> bool:
        """Return whether the kernel's functions lack the basis, on a subsample."""
        if isinstance(kernel, DistanceKernel | Linear):
            return isinstance(kernel, Linear)
        rows = np.arange(0, len(operator), len(operator) // _SPAN_SAMPLE_SIZE + 1)
        with np.errstate(over="ignore", invalid="ignore"):
            matrix = operator.backend.to_host(
                operator.compute_kernel_principal_block(rows, mirror=True)
            )
        if not np.isfinite(matrix).all() or matrix.diagonal().min() < 0:
            return False  # the solvers report these errors
        factor, pivots, rank, _ = lapack.dpstrf(matrix, lower=True)
        if rank == len(rows):
            return False
        span = np.linalg.qr(np.tril(factor)[:, :rank])[0]
        basis = self.compute_basis(X, indices[rows[pivots - 1]])
        return bool(np.mean((basis - span @ (span.T @ basis)) ** 2) >= 1e-6)

    def build_projection(
        self, operator: Operator, X: InputMatrix, indices: Index
    ) -> Projection | None:
        """Return the projection that eliminates a joint trend from the system."""
        if not self.is_joint:
            return None
        return Projection.from_basis(
            self.compute_basis(X, indices), operator.ridge.weights, operator.backend
        )

    @staticmethod
    def center_kernel(
        kernel: Kernel, X: InputMatrix, center: HostArray | None = None
    ) -> Kernel:
        """Return the linear kernel on centered features, and any other unchanged."""
        return (
            _CenteredLinear(center)
            if type(kernel) is Linear and not sparse.issparse(X)
            else kernel
        )

    def build_prior_kernel(
        self, kernel: Kernel, X: InputMatrix, indices: Index
    ) -> Kernel:
        """Return the Gaussian process's kernel, which includes a joint intercept."""
        if self.polynomial or not (self.is_joint and isinstance(kernel, FormulaKernel)):
            return kernel
        X = X[indices[:: len(indices) // _PRIOR_SAMPLE_SIZE + 1]]
        centered: Any = self.center_kernel(kernel, X, X.mean(axis=0))
        return _KernelPlusConstant(
            centered, _PRIOR_VARIANCE * (abs(centered(X).diagonal()).mean() or 1.0)
        )


@dataclass(frozen=True, eq=False)
class _CenteredLinear(Linear):
    """(x - c)·(z - c), which avoids cancellation if the samples are far from 0."""

    center: HostArray | None

    def transform(
        self, rows: InputMatrix, origin: Array | None, xp: Any
    ) -> InputMatrix:
        return rows - (origin if self.center is None else self.center)

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        return gradient


@dataclass(frozen=True, eq=False)
class _KernelPlusConstant(FormulaKernel):
    """A large constant acts as an intercept of unknown size."""

    kernel: FormulaKernel
    constant: float

    @property
    def pairing(self) -> Pairing:  # type: ignore[override]
        return self.kernel.pairing

    def profile(self, t: Array) -> Array:
        return self.kernel.profile(t) + self.constant

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        return self.kernel.pull_back(rows, gradient, xp)

    def embed(
        self, rows: InputMatrix, origin: Array | None, dtype: DType, xp: Any
    ) -> Points:
        return self.kernel.embed(rows, origin, dtype, xp)

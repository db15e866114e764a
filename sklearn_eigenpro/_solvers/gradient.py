"""Stochastic gradient descent, plain or with the EigenPro preconditioner.

Steps are those on A scaled to a unit diagonal, so that neither a few small weights
nor a kernel with a large diagonal shrinks them all.
"""

from functools import lru_cache

import numpy as np

from .._arrays import FLOAT64, Array, Index, dot_columns
from .._linalg import compute_top_eigenpairs, draw_random_batches
from .._operator import Budget, Operator
from .base import Solver
from .preconditioner import Preconditioner
from .records import SolverInfo, SolverOptions, Stepper, Update
from .sweep import BatchStep, run_sweep

_SPECTRUM_SAMPLE_SIZE = 4096
_EIGENVALUE_MARGIN = 1.1  # on λ, which is measured on a sample
_MIN_BATCH_SIZE = 64  # below it, the interpreter costs more than the kernel
_MAX_BATCH_SIZE = 8192
# Subspace iteration holds a few float64 copies of a basis of 1.5 times the rank.
_EIGENSOLVER_BYTES_PER_ENTRY = 48


class GradientSolver(Solver):
    """Steps g = η r_B on random batches. An epoch that diverges is undone."""

    @classmethod
    def estimate_batch_budget(cls, operator: Operator, options: SolverOptions) -> int:
        rank = (
            0
            if options.solver == "sgd"
            else min(options.n_components or 0, len(operator))
        )
        return Budget.compute_min_total(
            "features",
            _EIGENSOLVER_BYTES_PER_ENTRY
            * _choose_subsample_size(operator, options)
            * rank,
        )

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        self._operator, self._options = operator, options
        self._preconditioner = _build_eigenpro_preconditioner(operator, options)
        beta, top_eigenvalue = _estimate_deflated_spectrum(
            self._preconditioner, options.rng
        )
        batch_size = options.batch_size or int(
            np.clip(beta / top_eigenvalue, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)
        )
        batch_size = min(batch_size, len(operator))
        learning_rate = options.learning_rate or 1 / (
            beta + (batch_size - 1) * top_eigenvalue
        )
        self.info = SolverInfo(
            options.solver, batch_size, self._preconditioner.rank, learning_rate
        )

    def create_stepper(self) -> Stepper:
        return self.run_epoch

    def run_epoch(self, residual: Array) -> Update:
        """Return an epoch's update, halving the learning rate until it is stable."""
        while (update := self.try_epoch(residual)) is None:
            pass
        return update

    def try_epoch(self, residual: Array, max_overshoot: float = 2.0) -> Update | None:
        """Return an epoch's update, or halve the learning rate and return None.

        ``max_overshoot`` bounds the step length over the optimal one. At 2, the
        objective is back at its initial value.
        """
        batch_size, learning_rate = self.info.batch_size, self.info.learning_rate
        partition = draw_random_batches(
            len(self._operator), batch_size, self._options.rng
        )
        batches = (
            _Minibatch(self._preconditioner, rows, learning_rate)
            for rows in partition.batches
        )
        with np.errstate(over="ignore", invalid="ignore"):
            result = run_sweep(
                self._operator,
                self._preconditioner,
                partition,
                batches,
                residual,
                self._options.progress_callback,
            )
            if (max_overshoot * result.slope - result.curvature).sum() >= 0:
                return result.update
        if learning_rate / 2 * batch_size < 1e-3:  # rounding errors dominate any step
            return Update(0 * residual, 0 * residual)
        self.info = self.info._replace(learning_rate=learning_rate / 2)
        return None


class _Minibatch:
    """A batch of any size, which uses Φ_B and A_BB only through products."""

    def __init__(
        self, preconditioner: Preconditioner, rows: Index, learning_rate: float
    ) -> None:
        self._operator = preconditioner.operator
        self._rows, self._learning_rate = rows, learning_rate
        self._chunks = self._operator.budget.split_rows(
            len(rows), max(preconditioner.rank, 1)
        )
        # A batch of a single chunk gets its features only once.
        self._get_features = lru_cache(maxsize=1)(
            lambda chunk: preconditioner.get_features(rows[chunk])
        )

    def feature_matvec(self, coef: Array) -> Array:
        coef = coef.astype(self._operator.dtype)
        parts = [self._get_features(chunk) @ coef for chunk in self._chunks]
        return self._operator.backend.xp.concatenate(parts)

    def compute_step(self, residual: Array) -> BatchStep:
        operator, rows = self._operator, self._rows
        diagonal = operator.diagonal[operator.backend.to_device(rows)]
        coef = (self._learning_rate * residual / diagonal[:, None]).astype(
            operator.dtype
        )
        projection = sum(
            self._get_features(chunk).T @ coef[chunk] for chunk in self._chunks
        )
        diagonal_product = operator.matvec(coef, rows, rows) - self.feature_matvec(
            projection
        )
        return BatchStep(coef, projection, diagonal_product)


def _choose_subsample_size(operator: Operator, options: SolverOptions) -> int:
    default = max(
        2000 if len(operator) <= 100_000 else 10_000, 10 * (options.n_components or 0)
    )
    return min(options.subsample_size or default, len(operator))


def _build_eigenpro_preconditioner(
    operator: Operator, options: SolverOptions
) -> Preconditioner:
    """Take W = U sqrt((1 - σ_{q+1}/σ) / σ), which caps the spectrum at σ_{q+1}."""
    backend, rng = operator.backend, options.rng
    subsample_size = _choose_subsample_size(operator, options)
    rank = 0 if options.solver == "sgd" else options.n_components
    if rank is None:
        bytes_per_rank = _EIGENSOLVER_BYTES_PER_ENTRY * subsample_size
        rank = min(subsample_size // 12, operator.budget["features"] // bytes_per_rank)
    # Samples of low weight barely affect the spectrum, but their large ridge would
    # amplify every correction to their coefficients.
    ridge = backend.to_host(operator.ridge.values)
    kernel_diagonal = backend.to_host(operator.diagonal) - ridge
    eligible = np.flatnonzero(ridge <= np.maximum(10 * ridge.min(), kernel_diagonal))
    subsample_size = min(subsample_size, len(eligible))
    rank = min(rank, subsample_size - 1)
    if rank <= 0:
        return _build_from_factor(
            operator, np.empty(0, np.intp), backend.xp.zeros((0, 0))
        )
    subsample = np.sort(rng.choice(eligible, subsample_size, replace=False))
    scale = operator.diagonal[backend.to_device(subsample)][:, None] ** -0.5
    values, vectors = compute_top_eigenpairs(
        lambda basis: scale * operator.matvec(scale * basis, subsample, subsample),
        subsample_size,
        rank + 1,
        backend,
        rng,
    )
    # A cutoff at the rounding level would stop progress along the top eigenvectors.
    noise = 1000 * float(np.finfo(operator.dtype).eps) * float(values[0])
    rank = max(int((values > noise).sum()) - 1, 0)
    leading, cutoff = values[:rank], values[rank]
    weights = backend.xp.sqrt(abs(1 - cutoff / leading) / leading)
    return _build_from_factor(operator, subsample, scale * vectors[:, :rank] * weights)


def _build_from_factor(
    operator: Operator, subsample: Index, W: Array
) -> Preconditioner:
    W = W.astype(operator.dtype)
    return Preconditioner(
        operator,
        subsample,
        W.shape[1],
        lambda coef: W @ coef.astype(W.dtype),
        W.T.__matmul__,
    )


def _estimate_deflated_spectrum(
    preconditioner: Preconditioner, rng: np.random.Generator
) -> tuple[float, float]:
    """Return β and λ: the deflated kernel's largest diagonal entry and eigenvalue.

    λ is per sample. The subsample's σ_{q+1} underestimates it, since the preconditioner
    was fitted there, so both are measured on a new subsample.
    """
    operator = preconditioner.operator
    max_count = operator.budget["blocks"] // (8 * max(preconditioner.rank, 16))
    sample_count = min(len(operator), _SPECTRUM_SAMPLE_SIZE, max(max_count, 2))
    rows = np.sort(rng.choice(len(operator), sample_count, replace=False))
    scale = operator.diagonal[operator.backend.to_device(rows)][:, None] ** -0.5
    features = scale * preconditioner.get_features(rows).astype(FLOAT64)

    def multiply_deflated(basis: Array) -> Array:
        product = scale * operator.matvec(scale * basis, rows, rows)
        return product - features @ (features.T @ basis)

    eps = float(np.finfo(operator.dtype).eps)
    beta = max(1 - float(dot_columns(features.T, features.T).min()), eps)
    top_eigenvalue = float(
        compute_top_eigenpairs(
            multiply_deflated, sample_count, 1, operator.backend, rng
        )[0][0]
    )
    return beta, _EIGENVALUE_MARGIN * max(top_eigenvalue, eps) / sample_count

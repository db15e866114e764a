"""Cross-validation losses on local subsamples, in closed form.

The best hyperparameters depend on the density of the samples, so a uniform subsample
would tune them for a sparser problem. A local subsample holds all the samples around
a random one, and a few from elsewhere for the global shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._arrays import (
    FLOAT64,
    Array,
    DType,
    HostArray,
    Index,
    add_to_diagonal,
    dot_columns,
    dot_rows,
    split_range,
)
from .._linalg import (
    CholeskyFactor,
    compute_feature_distances,
    compute_loo_residuals,
    find_smallest,
)
from .._operator import MatrixFreeOperator, Operator, Projection
from .._preprocessing import Task, assign_folds, decode_classes, find_scorable

MAX_FULL_SIZE = 1000
"""Up to this many samples, cross-validation uses all of them."""

_NEAR_COUNT, _FAR_COUNT, _SCORED_COUNT = 320, 80, 160
SUBSAMPLE_SIZE = _NEAR_COUNT + _FAR_COUNT
_GROUP_FOLD_COUNT = 5
_MAX_DISTANCE_COUNT = 2**21

# A solve leaves a residual of about eps times the norm of its coefficients.
_MAX_COEF_NORM = 1e7  # over the norm of the targets


@dataclass(frozen=True)
class SelectionData:
    """Distinct samples to cross-validate on, each output scaled to unit variance."""

    operator: Operator
    """With any joint intercept projected out, or the surrogate of a polynomial's."""
    kernel_operator: MatrixFreeOperator
    targets: HostArray
    target_scale: HostArray
    task: Task
    groups: Index | None = None
    replicate_counts: HostArray | None = None
    """How many separate measurements each sample is the mean of."""
    scatter: HostArray | None = None
    """Their weighted sum of squared deviations from that mean."""
    feature_range: Array = None
    """For metric learning, each feature's minimum and maximum over all of X."""

    can_factor: bool = True
    """Whether the final solver may fall back to a factorization."""
    basis: HostArray | None = None
    """The terms of a polynomial trend, which each subsample eliminates itself."""

    @cached_property
    def median_weight(self) -> float:
        return _find_median(self.operator.backend.to_host(self.operator.ridge.weights))

    @cached_property
    def is_weighted(self) -> bool:
        return bool((self.operator.ridge.weights != 1).any())

    @property
    def measurement_weight(self) -> float:
        """The median weight of a single replicate."""
        if self.replicate_counts is None:
            return self.median_weight
        weights = self.operator.backend.to_host(self.operator.ridge.weights)
        return _find_median(weights / self.replicate_counts)

    @cached_property
    def is_scorable(self) -> HostArray:
        """False for a class of one sample or group, which no other can predict."""
        if self.groups is not None:
            return find_scorable(self.targets, self.groups, self.task)
        if self.task != "multiclass":
            return np.ones(len(self.targets), bool)
        classes = decode_classes(self.targets - self.targets.min(axis=0), self.task)
        counts = np.bincount(classes, self.replicate_counts)
        return np.asarray(counts[classes] > 1)


def _find_median(values: HostArray) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


class Subsample(NamedTuple):
    """Samples of which the last ``scored_count`` are scored.

    Each is left out in turn or, with groups, all of them at once.
    """

    indices: Index
    scored_count: int

    @property
    def scored_indices(self) -> Index:
        return self.indices[-self.scored_count :]


def draw_subsamples(
    data: SelectionData,
    count: int,
    rng: np.random.Generator,
    size_factor: float = 1,
    max_full_size: int = MAX_FULL_SIZE,
) -> list[Subsample]:
    """Return ``count`` local subsamples, or all samples if they are few."""
    n, everything = len(data.operator), np.arange(len(data.operator))
    folds = None
    if data.groups is not None:
        folds = assign_folds(data.groups, _GROUP_FOLD_COUNT)
    if n <= max_full_size:
        if folds is None:
            return [Subsample(everything, n)]
        return [
            Subsample(np.argsort(folds == fold, kind="stable"), int(size))
            for fold, size in enumerate(np.bincount(folds))
        ]

    factor = min(size_factor, max(n // 500, 1))
    near_count, far_count, scored_count = (
        int(factor * each) for each in (_NEAR_COUNT, _FAR_COUNT, _SCORED_COUNT)
    )
    seeds, subsamples = rng.choice(n, count, replace=False), []
    neighborhoods = _find_neighborhoods(
        data.operator, seeds, folds, near_count, scored_count
    )
    for seed, (near, scored) in zip(seeds, neighborhoods, strict=True):
        training = everything if folds is None else everything[folds != folds[seed]]
        others = rng.choice(
            training, min(len(near) + far_count, len(training)), replace=False
        )
        far = others[~np.isin(others, near)][:far_count]
        indices = np.concatenate([far, near[::-1], scored])
        subsamples.append(Subsample(indices, len(scored) or scored_count))
    return subsamples


def _find_neighborhoods(
    operator: Operator,
    seeds: Index,
    folds: Index | None,
    near_count: int,
    scored_count: int,
) -> list[list[Index]]:
    """Return each seed's nearest samples outside its fold, and those within it."""
    empty = np.empty(0, np.intp), np.empty(0)
    nearest = [[empty, empty] for _ in seeds]
    for chunk in split_range(len(operator), _MAX_DISTANCE_COUNT // len(seeds)):
        rows = np.arange(chunk.start, chunk.stop)
        for seed, known, distances in zip(
            seeds,
            nearest,
            compute_feature_distances(operator, seeds, rows),
            strict=True,
        ):
            is_scored = (
                np.zeros(len(rows), bool)
                if folds is None
                else folds[chunk] == folds[seed]
            )
            for side, (mask, count) in enumerate(
                [(~is_scored, near_count), (is_scored, scored_count)]
            ):
                indices, values = (
                    np.append(known[side][0], rows[mask]),
                    np.append(known[side][1], distances[mask]),
                )
                best = find_smallest(values, count) if len(values) else indices
                known[side] = indices[best], values[best]
    return [[indices for indices, _ in each] for each in nearest]


class SubsampleScorer:
    """The cross-validation losses of one kernel on one subsample, for any alpha.

    Samples are scaled by the roots of their weights, so the ridge is alpha I.
    """

    def __init__(
        self, data: SelectionData, operator: Operator, subsample: Subsample
    ) -> None:
        self._backend = backend = operator.backend
        indices, self._scored_count = subsample
        root = operator.ridge.weights[backend.to_device(indices)][:, None] ** 0.5
        self._targets = root * backend.to_device(data.targets[indices])
        self._matrix = operator.with_alpha(0).compute_principal_block(
            indices, mirror=True
        )
        self._is_holdout = data.groups is not None
        self._training = slice(len(indices) - self._scored_count * self._is_holdout)
        if data.is_weighted:
            self._matrix *= root * root.T
        self._trend_leverages: HostArray | None = None
        if data.basis is not None:
            self._eliminate_trend(backend.to_host(root) * data.basis[indices])
        self.kernel_scale = (
            abs(float((self._matrix.diagonal() / root[:, 0] ** 2).mean()))
            * data.median_weight
        )
        self.max_diagonal = float(self._matrix.diagonal().max())
        self._can_factor = data.can_factor and len(indices) == len(operator)
        self._replicates = None
        if data.replicate_counts is not None and data.scatter is not None:
            scored = subsample.scored_indices
            self._replicates = data.replicate_counts[scored, None], data.scatter[scored]
        self.is_solvable = True
        """False once a system has proved too ill-conditioned for an exact solve."""

    def compute_losses(self, alpha: float, dtype: DType = FLOAT64) -> HostArray:
        """Return weighted squared errors, of shape (scored_count, n_outputs)."""
        backend, targets = self._backend, self._targets[self._training]

        def build_matrix() -> Array:
            matrix = self._matrix[self._training, self._training].astype(
                dtype, order="C"
            )
            add_to_diagonal(matrix, alpha)
            return matrix

        try:
            factor = CholeskyFactor(backend, backend.cholesky(build_matrix()))
        except np.linalg.LinAlgError:
            # A small system falls back to eigh, but a large one would need a ridge.
            self.is_solvable &= self._can_factor
            diagonal = self._matrix.diagonal()[self._training] + alpha
            factor = CholeskyFactor.from_matrix(backend, build_matrix, diagonal)
        coef = factor.solve(targets)
        if alpha * _MAX_COEF_NORM < self.max_diagonal < 1e100:
            limits = (
                _MAX_COEF_NORM**2
                * dot_columns(targets, targets)
                / (self.max_diagonal or 1) ** 2
            )
            self.is_solvable &= not bool((dot_columns(coef, coef) > limits).any())
        if self._is_holdout:
            return self._compute_holdout_losses(coef)
        inverse_diagonal = factor.compute_inverse_diagonal(self._scored_count)
        return self._compute_loo_losses(
            coef[-self._scored_count :], inverse_diagonal, alpha
        )

    def iter_losses(self, alphas: HostArray) -> Iterator[HostArray]:
        """Yield :meth:`compute_losses` for each alpha, from one eigendecomposition."""
        values, vectors = self._backend.eigh(
            self._matrix[self._training, self._training]
        )
        values = abs(values) + 1e-15 * abs(values).max() + 1e-300
        coordinates = vectors.T @ self._targets[self._training]
        scored = vectors[-self._scored_count :]
        squares = scored**2
        for alpha in alphas.tolist():
            inverse = 1 / (values + alpha)
            solution = inverse[:, None] * coordinates
            if self._is_holdout:
                yield self._compute_holdout_losses(vectors @ solution)
            else:
                yield self._compute_loo_losses(
                    scored @ solution, squares @ inverse, alpha
                )

    def _eliminate_trend(self, basis: HostArray) -> None:
        """Project the matrix and the targets, by a fit on the training samples."""
        backend, ones = self._backend, np.ones(len(basis))
        P, Q = projection = Projection.from_basis(
            basis, ones * (np.arange(len(basis)) < self._training.stop), backend
        )
        KQ = self._matrix @ Q
        left, right, shift = projection.compute_factors(
            KQ, self._matrix.diagonal(), backend.to_device(ones), backend.xp
        )
        self._matrix -= left @ right.T
        self._targets = projection.compute_residuals(self._targets)
        self._trend_leverages = backend.to_host(dot_rows(P, Q))[
            -self._scored_count :, None
        ]
        self._trend_eigenvalue = float(
            (2 * shift - Q.T @ KQ).diagonal().sum() / (Q * Q).sum()
        )

    def _compute_holdout_losses(self, coef: Array) -> HostArray:
        scored = slice(self._training.stop, None)
        predictions = self._matrix[scored, self._training] @ coef
        return self._backend.to_host((self._targets[scored] - predictions) ** 2)

    def _compute_loo_losses(
        self, coef: Array, inverse_diagonal: Array, alpha: float
    ) -> HostArray:
        """A leave-one-out residual is the coefficient over its entry of diag(A⁻¹)."""
        coef, diagonal = (
            self._backend.to_host(each).astype(float)
            for each in (coef, inverse_diagonal[:, None])
        )
        if self._trend_leverages is not None:  # the raised eigenvalues do not count
            diagonal = np.maximum(
                diagonal - self._trend_leverages / (self._trend_eigenvalue + alpha),
                1e-12 * diagonal,
            )
        losses = compute_loo_residuals(coef, diagonal[:, 0]) ** 2
        if self._replicates is None:
            return np.asarray(losses)
        # Leave out one replicate at a time. Each has its fraction of the leverage.
        counts, scatter = self._replicates
        remainder = np.maximum(1 - (1 - alpha * diagonal) / counts, 0.5)
        return np.where(
            counts > 1, (scatter + (alpha * coef) ** 2) / remainder**2, losses
        )


def compute_standard_error(values: HostArray, groups: Index | None) -> float:
    """Return the standard error of ``values.sum()``, robust to correlated groups."""
    deviations = values - values.sum() / len(values)
    if groups is not None:
        deviations = np.bincount(groups, deviations)
    return float(deviations @ deviations) ** 0.5

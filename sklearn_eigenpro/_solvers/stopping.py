"""The stopping criterion of the iterative solvers.

``tol`` bounds the residual norm relative to the target norm. A few huge targets, or
samples of negligible weight, would then permit errors as large as all other targets.
So a robust standard deviation of the targets is the reference, where that is smaller.
"""

from functools import partial
from math import isqrt

import numpy as np

from .._arrays import Array, compute_max_norm_ratio, dot_columns
from .._linalg import CholeskyFactor, compute_feature_distances, find_smallest
from .._operator import Operator

_VARIANCE_SAMPLE_SIZE = 2000
_WINSORIZED_FRACTION = 0.05  # of the targets, at each end
_STD_MARGIN = 2  # so that targets without outliers keep their norm as the reference
_CLIPPED_WEIGHT_COUNT = 30  # so that a few large weights cannot determine the variance

GENERALIZATION_ERROR_FRACTION = 0.05
_SUBSAMPLE_COUNT, _SUBSAMPLE_SIZE, _SCORED_COUNT = 6, 200, 20

_MIN_AUTOMATIC_TOL = 1e-11  # the criterion tightens tol no further


class StoppingCriterion:
    """Met when each output's residual is within ``tol`` of its reference norm."""

    def __init__(self, targets: Array, tol: float) -> None:
        self.targets, self.tol = targets, tol
        self.reference = self.norms = dot_columns(targets, targets)
        self._robust_squared_norms: Array = None
        self._generalization_error: Array = None

    def compute_relative_residual(self, residual: Array) -> float:
        """Return the residual norm over the target norm, for the worst output."""
        return compute_max_norm_ratio(dot_columns(residual, residual), self.norms)

    def compute_scaled_residual(self, residual: Array) -> float:
        """Return the residual norm over the reference norm, for the worst output."""
        return compute_max_norm_ratio(dot_columns(residual, residual), self.reference)

    @property
    def strictest_tol(self) -> float:
        """The relative residual that the most demanding output must reach."""
        return self.tol / (compute_max_norm_ratio(self.norms, self.reference) or 1.0)

    def measure_targets(
        self,
        reference_operator: Operator,
        working_operator: Operator,
        uses_generalization_error: bool,
        rng: np.random.Generator,
    ) -> None:
        """Estimate the robust variances and, optionally, the generalization error.

        Only the first call has an effect.
        """
        if self._robust_squared_norms is not None or not self.tol:
            return
        n = len(reference_operator)
        self._robust_squared_norms = n * compute_robust_variances(
            reference_operator, self.targets
        )
        if uses_generalization_error:
            self._generalization_error = n * _estimate_generalization_error(
                reference_operator, working_operator, self.targets, rng
            )
        self.update_reference(0 * self.targets[:1])

    def update_reference(self, training_residuals: Array) -> None:
        """Update the reference, with the training error as a floor on the estimate."""
        if self._robust_squared_norms is None:
            return
        reference = np.minimum(self.norms, self._robust_squared_norms)
        if self._generalization_error is not None:
            error = np.maximum(
                self._generalization_error,
                dot_columns(training_residuals, training_residuals),
            )
            reference = np.minimum(
                reference, error * (GENERALIZATION_ERROR_FRACTION / self.tol) ** 2
            )
        min_reference = self.norms * min(_MIN_AUTOMATIC_TOL / self.tol, 1) ** 2
        self.reference = np.maximum(reference, min_reference)


def compute_robust_variances(operator: Operator, device_targets: Array) -> Array:
    """Return an upper bound on the winsorized variance of each output.

    It is infinite for an output that is constant on almost all samples.
    """
    backend, n = operator.backend, len(operator)
    targets, weights = map(backend.to_host, (device_targets, operator.ridge.weights))
    rank = n - 1 - min(_CLIPPED_WEIGHT_COUNT, n // 10)
    max_weight = np.partition(weights, rank)[rank]
    quantiles = (np.arange(size := min(n, _VARIANCE_SAMPLE_SIZE)) + 0.5) / size
    tail_count = int(_WINSORIZED_FRACTION * size)
    min_std = np.full(targets.shape[1], np.inf)
    for cumulative_weights in (
        np.arange(1.0, n + 1),
        np.cumsum(weights.clip(max=max_weight)),
    ):
        sample = np.sort(
            targets[
                np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
            ],
            axis=0,
        )
        low, high = sample[[tail_count, -1 - tail_count]]
        std = sample.clip(low, high).std(axis=0)
        min_std = np.where(high > low, np.minimum(min_std, std), min_std)
        if weights.min() == max_weight:
            break
    return backend.to_device((_STD_MARGIN * min_std) ** 2)


def _estimate_generalization_error(
    reference_operator: Operator,
    working_operator: Operator,
    targets: Array,
    rng: np.random.Generator,
) -> Array:
    """Return the mean squared error of predicting a few samples from neighbors."""
    backend, n = reference_operator.backend, len(reference_operator)
    size = min(n, _SUBSAMPLE_SIZE, isqrt(reference_operator.budget["blocks"] // 16))
    seeds = np.sort(rng.choice(n, min(_SUBSAMPLE_COUNT, n), replace=False))
    squared_errors = []
    for distances in compute_feature_distances(working_operator, seeds, np.arange(n)):
        neighbors = find_smallest(distances, size)
        indices = np.concatenate(
            [neighbors[size // 2 :], rng.permutation(neighbors[: size // 2])]
        )
        device_indices = backend.to_device(indices)
        factor = CholeskyFactor.from_matrix(
            backend,
            partial(reference_operator.compute_principal_block, indices),
            working_operator.diagonal[device_indices],
        )
        # Each is the error of predicting that sample from its predecessors.
        errors = factor.lower.diagonal()[:, None] * factor.solve_lower(
            targets[device_indices]
        )
        squared_errors.append((errors[-_SCORED_COUNT:] ** 2).mean(axis=0))
    return sum(squared_errors) / len(squared_errors)

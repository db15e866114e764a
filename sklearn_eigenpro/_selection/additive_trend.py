"""Fits the additive trend by generalized least squares under the kernel.

The covariance of the residuals is approximated by its blocks on neighborhoods, so a
pass takes linear time. Each group of terms has a prior variance that maximizes the
marginal likelihood. Two classes are fitted through Gaussian pseudo-observations.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._additive import AdditiveFunction
from .._arrays import FLOAT32, HostArray, Index, add_to_diagonal, dot_rows, split_range
from .._linalg import (
    CholeskyFactor,
    partition_by_random_projection,
    project_on_anchor_axes,
)
from ..backends import Backend, Formula, Points
from .additive_basis import RAMPS, AdditiveBasis
from .logistic import compute_pseudo_observations

_BLOCK_SIZE = 700
_MAX_CACHED_VALUES = 2**26
_HYPERPRIOR_WEIGHT = (
    0.5  # of the mean variance of a group's kind, in degrees of freedom
)
_CONSTANT_VARIANCE = 10
_MIN_VARIANCE = 1e-6  # of the residuals, which float32 cannot resolve further
_ERROR_DRAW_COUNT = 48
_EXTENSION = 0.3  # of a feature's range, over which its effect is extrapolated
_MAX_SECANT_MULTIPLE = 2
_OUTLIER_RATIO = 4  # of a leave-one-out residual to their root mean square
_DAMPING = 0.3
_LOGISTIC_PASS_COUNT = 4

type InverseFactorFunction = Callable[[Index], Any]
"""Returns L⁻¹, where LLᵀ is the covariance of those samples' residuals."""


class TrendSamples(NamedTuple):
    """Distinct samples on the host. A typical measurement has the weight 1."""

    X: HostArray
    code_counts: Index
    targets: HostArray
    """Standardized or, if ``is_logistic``, the fraction of the second class."""
    weights: HostArray
    is_logistic: bool
    is_regression: bool
    output_rank: int
    """The number of linearly independent outputs."""
    scatter: float = 0.0
    """The weighted sum of squares of merged replicates about their means."""
    replicate_count: float = 0.0
    """Its degrees of freedom, per output."""


class TrendEstimator:
    """A Bayesian additive model. It starts as the fit for independent residuals."""

    def __init__(self, samples: TrendSamples, host: Backend) -> None:
        self.samples, self._host = samples, host
        self.basis = basis = AdditiveBasis(samples.X, samples.code_counts)
        n, feature_count = samples.X.shape
        self._is_cached = (
            n * (len(basis.term_groups) + _BLOCK_SIZE) <= _MAX_CACHED_VALUES
        )
        self._terms = basis.compute_terms(samples.X) if self._is_cached else None
        self.targets, self.weights = samples.targets, samples.weights
        """What a least-squares fit takes: pseudo-observations, for two classes."""
        self._variances = np.where(basis.group_kinds == RAMPS, 0.1, 1) / feature_count
        self._variances *= 1 if samples.is_logistic else 0.3
        self._amplitude = 1.0
        self.coef = np.zeros((1 + len(basis.term_groups), samples.targets.shape[1]))
        self.degrees_of_freedom = np.zeros(len(basis.group_kinds))
        """The effective number of parameters of each group, per output."""
        if samples.is_logistic:
            self.targets, self.weights = self._compute_pseudo_observations(
                None, np.zeros(n)
            )

        blocks = [np.arange(n)[each] for each in split_range(n, 4 * _BLOCK_SIZE)]

        def compute_inverse_factor(rows: Index) -> Any:
            return sparse.diags_array(self.weights[rows] ** 0.5, dtype=FLOAT32)

        if samples.is_regression:
            self._run_pass(blocks, compute_inverse_factor, 1.0, 0)
            self._reduce_outlier_weights()
        for update_count in (0, 2, 2, 2, 2) if samples.is_logistic else (8,):
            self._run_pass(blocks, compute_inverse_factor, 1.0, update_count)

    def refit_under_kernel(
        self,
        Z: HostArray,
        formula: Formula,
        alpha: float,
        needs_loo: bool = False,
        is_final: bool = False,
    ) -> None:
        """Refit for residuals whose covariance is ∝ k(Z, Z) + alpha / weights."""
        host, Z = self._host, (Z - Z.mean(axis=0)).astype(FLOAT32)
        blocks = partition_by_random_projection(
            np.arange(len(Z)),
            _BLOCK_SIZE,
            partial(project_on_anchor_axes, Z, host),
            host,
            np.random.default_rng(0),
        ).batches

        def compute_inverse_factor(rows: Index) -> HostArray:
            centered = Z[rows] - Z[rows].mean(axis=0)
            points = Points(centered, dot_rows(centered, centered))
            ridge = (alpha / self.weights[rows]).astype(FLOAT32)

            def build_matrix() -> HostArray:
                matrix = np.empty((len(rows), len(rows)), FLOAT32)
                host.evaluate(formula, points, points, matrix)
                add_to_diagonal(matrix, ridge)
                return matrix

            factor = CholeskyFactor.from_matrix(host, build_matrix, ridge + 1)
            return np.asarray(host.invert_triangular(factor.lower))

        needs_loo |= is_final
        if is_final and self.samples.is_logistic:
            for _ in range(_LOGISTIC_PASS_COUNT - 1):
                self._run_pass(blocks, compute_inverse_factor, alpha, 1)
        self._run_pass(
            blocks,
            compute_inverse_factor,
            alpha,
            2 if self.samples.is_logistic else 5,
            needs_loo,
        )

    def compute_loo_losses(self) -> HostArray:
        """Return each sample's weighted leave-one-out log loss or absolute error."""
        samples = self.samples
        losses = abs(self.loo_residuals)
        if samples.is_logistic:
            losses = (
                np.logaddexp(0, self.loo_logits) - samples.targets * self.loo_logits
            )
        return np.asarray(samples.weights * losses.sum(axis=1))

    def draw_residuals(self, count: int, rng: np.random.Generator) -> HostArray:
        """Return the targets less ``count`` draws of the trend, side by side."""
        noise = rng.standard_normal((len(self.coef), count * self.coef.shape[1]))
        coef = np.tile(self.coef, count) + self._covariance_root.T @ noise
        trends = self._compute_terms(np.arange(len(self.targets))) @ coef.astype(
            FLOAT32
        )
        return np.asarray(np.tile(self.targets, count) - trends)

    def compute_chi_squares(self) -> HostArray:
        """Return each feature's sum of squared effects, in units of the noise."""
        terms = self._compute_terms(np.arange(len(self.targets)))[:, 1:]
        features = self.basis.group_features[self.basis.term_groups]
        effects = (
            terms[:, features == j] @ self.coef[1:][features == j].astype(FLOAT32)
            for j in range(self.samples.X.shape[1])
        )
        squares = [self.weights @ dot_rows(each, each) for each in effects]
        return np.array(squares) / self._amplitude

    def build_functions(self) -> tuple[AdditiveFunction, AdditiveFunction]:
        """Return the trend without its constant ``coef[0]``, and draws of its error.

        The draws' sum of squares is its variance, in units of the kernel's amplitude.
        """
        rng, output_count = np.random.default_rng(0), self.coef.shape[1]
        draw_scale = (_ERROR_DRAW_COUNT * self._amplitude) ** -0.5
        errors = self._covariance_root.T @ rng.normal(
            0, draw_scale, (len(self.coef), _ERROR_DRAW_COUNT)
        )
        both = self.basis.build_function(np.hstack([self.coef, errors])[1:])
        all_knots, parts = [], []
        for j, code_count in enumerate(self.basis.code_counts):
            knots, values = both.knots[j], both.get_values(j)
            if not code_count:
                knots, values = _extend_linearly(knots, values)
            elif code_count >= len(knots):
                first, knots = len(knots) - 1, np.arange(code_count, dtype=float)
                means, stds = self._estimate_code_effects(j)
                noise = rng.normal(0, draw_scale, (code_count, _ERROR_DRAW_COUNT))
                rare = values[first] + np.hstack([means, stds * noise])[first:]
                values = np.vstack([values[:first], rare])
            # Nothing makes up for the error at an unseen level: the last code.
            seen = slice(code_count - 1 if code_count else None)
            values[seen, output_count:] *= self._error_fraction**0.5
            all_knots.append(knots)
            parts.append(values)
        parts[0] = parts[0] + np.append(
            np.zeros(output_count), errors[0] * self._error_fraction**0.5
        )
        effects, draws = np.hsplit(np.vstack(parts), [output_count])
        return AdditiveFunction(all_knots, effects.copy()), AdditiveFunction(
            all_knots, draws.copy()
        )

    def _estimate_code_effects(self, feature: int) -> tuple[HostArray, HostArray]:
        """Return each code's shrunken mean held-out residual, and its posterior std."""
        codes = self.samples.X[:, feature].astype(np.intp)
        summation = sparse.csr_array(
            (self._loo_precisions, (codes, np.arange(len(codes)))),
            (self.basis.code_counts[feature], len(codes)),
        )
        prior_precision = 1 / self._variances[self.basis.group_features == feature]
        precisions = (summation.sum(axis=1) + prior_precision)[:, None]
        return summation @ self.loo_residuals / precisions, precisions**-0.5

    def _reduce_outlier_weights(self) -> None:
        """Keep an outlier from becoming the effect of a rare level that it has."""
        squares = self.weights * dot_rows(self.loo_residuals, self.loo_residuals)
        factors = np.ones(len(squares))
        for _ in range(2):  # the outliers inflate the first limit
            limit = _OUTLIER_RATIO**2 * np.mean(factors * squares) + 1e-300
            factors = (limit / np.maximum(squares, limit)).clip(1e-3) ** 2
        self.weights = self.weights * factors

    def _compute_terms(self, rows: Index) -> HostArray:
        if self._terms is None:
            return self.basis.compute_terms(self.samples.X[rows])
        return np.asarray(self._terms[rows])

    def _run_pass(
        self,
        blocks: list[Index],
        compute_inverse_factor: InverseFactorFunction,
        alpha: float,
        update_count: int,
        needs_loo: bool = True,
    ) -> None:
        """Fit the coefficients, and then predict each sample from the others."""

        def compute_whitened_block(rows: Index) -> tuple[Index, Any, HostArray]:
            inverse, targets = (
                compute_inverse_factor(rows),
                self.targets[rows].astype(FLOAT32),
            )
            return (
                rows,
                inverse,
                inverse @ np.hstack([self._compute_terms(rows), targets]),
            )

        cached = (
            list(self._host.map(compute_whitened_block, blocks))
            if self._is_cached
            else None
        )

        def map_blocks(function: Callable[..., Any]) -> Iterator[Any]:
            return iter(
                self._host.map(
                    lambda i: function(
                        *(cached[i] if cached else compute_whitened_block(blocks[i]))
                    ),
                    range(len(blocks)),
                )
            )

        gram = sum(map_blocks(lambda _, __, both: (both.T @ both).astype(float)))
        if self.samples.is_logistic:
            self._amplitude = 1 / alpha
        self._fit_coef(np.asarray(gram), alpha, update_count)
        if not (needs_loo or self.samples.is_logistic):
            return

        term_count, ridge = len(self.coef), alpha / self.weights
        combination = np.vstack([-self.coef, np.eye(self.coef.shape[1])]).astype(
            FLOAT32
        )
        root = (self._covariance_root.T / self._amplitude**0.5).astype(FLOAT32)
        variances = np.empty((2, len(ridge)))
        dual_coef, diagonal = np.empty(self.targets.shape), np.empty(len(ridge))

        def invert_block(rows: Index, inverse: Any, both: HostArray) -> None:
            trend_spread = self._compute_terms(rows[::8]) @ root
            solved = inverse.T @ np.hstack(
                [both[:, :term_count] @ root, both @ combination]
            )
            spread, dual_coef[rows] = solved[:, :term_count], solved[:, term_count:]
            own = (inverse * inverse).sum(axis=0)
            diagonal[rows] = np.maximum(own - dot_rows(spread, spread), 1e-3 * own)
            variances[0, rows] = 1 / diagonal[rows] - 1 / own
            variances[1, rows] = dot_rows(trend_spread, trend_spread).mean()

        list(map_blocks(invert_block))
        self.loo_residuals = dual_coef / diagonal[:, None]
        # The kernel makes up for all but this fraction of the trend's variance.
        self._error_fraction = min(np.median(variances[0]) / variances[1].mean(), 1.0)
        self._loo_precisions = diagonal / self._amplitude
        if self.samples.is_logistic:
            self._update_pseudo_observations(
                ridge[:, None] * dual_coef, (1 - ridge * diagonal).clip(0, 0.999)
            )

    def _fit_coef(self, gram: HostArray, alpha: float, update_count: int) -> None:
        """Take the Gram matrix of the whitened terms and targets, side by side."""
        basis, rank, size = (
            self.basis,
            self.samples.output_rank,
            len(gram) - self.targets.shape[1],
        )
        matrix, rhs = gram[:size, :size], gram[:size, size:]
        total = gram[size:, size:].trace() + self.samples.scatter / alpha
        n = len(self.targets) + self.samples.replicate_count
        for update in range(update_count + 1):
            if not self.samples.is_logistic:
                residual = total + np.vdot(self.coef, matrix @ self.coef - 2 * rhs)
                count = rank * max(n - 1 - self.degrees_of_freedom.sum(), 1)
                self._amplitude = max(residual, _MIN_VARIANCE * (total or 1)) / count
            stds = (
                np.append(_CONSTANT_VARIANCE, self._variances[basis.term_groups]) ** 0.5
            )
            precision = matrix * np.outer(stds / self._amplitude, stds) + np.eye(size)
            factor = CholeskyFactor.from_matrix(
                self._host, precision.copy, precision.diagonal()
            )
            inverse = self._host.invert_triangular(factor.lower)
            root = self._covariance_root = inverse * stds
            self.coef = coef = root.T @ (root @ rhs) / self._amplitude
            self.degrees_of_freedom = np.bincount(
                basis.term_groups, 1 - dot_rows(inverse.T[1:], inverse.T[1:])
            ).clip(0)
            if update == update_count:
                break
            squares = np.bincount(basis.term_groups, dot_rows(coef[1:], coef[1:]))
            for _ in range(3):
                log_sums = np.bincount(basis.group_kinds, np.log(self._variances))
                means = np.exp(log_sums / np.bincount(basis.group_kinds).clip(1))
                self._variances = (
                    squares + _HYPERPRIOR_WEIGHT * means[basis.group_kinds]
                ) / (rank * self.degrees_of_freedom + _HYPERPRIOR_WEIGHT)

    def _update_pseudo_observations(
        self, residuals: HostArray, leverages: HostArray
    ) -> None:
        # A heavy sample stands for several measurements, of which one is left out.
        remainder = 1 - leverages / np.maximum(self.samples.weights, 1)
        self.loo_logits = self.targets - residuals / remainder[:, None]
        targets, weights = self._compute_pseudo_observations(
            self.loo_logits, leverages / self.weights / remainder
        )
        old, new = _DAMPING * self.weights, (1 - _DAMPING) * weights
        self.weights = old + new
        mixed = old[:, None] * self.targets + new[:, None] * targets
        change, self.targets = (
            mixed / self.weights[:, None] - self.targets,
            mixed / self.weights[:, None],
        )
        self.loo_residuals += change

    def _compute_pseudo_observations(
        self, logits: HostArray | None, variances: HostArray
    ) -> tuple[HostArray, HostArray]:
        targets, weights = compute_pseudo_observations(
            self.samples.targets[:, 0],
            self.samples.weights,
            None if logits is None else logits[:, 0],
            variances,
        )
        return targets[:, None], weights


def _extend_linearly(
    knots: HostArray, values: HostArray
) -> tuple[HostArray, HostArray]:
    """Add a knot at each end, along the secant over that half of the knots."""
    ends, middles = [0, -1], [len(knots) // 2, (len(knots) - 1) // 2]
    steps = np.array([-_EXTENSION, _EXTENSION]) * np.ptp(knots)
    fractions = steps / (knots[ends] - knots[middles])
    outer = values[ends] + fractions.clip(max=_MAX_SECANT_MULTIPLE)[:, None] * (
        values[ends] - values[middles]
    )
    return np.insert(knots, [0, len(knots)], knots[ends] + steps), np.vstack(
        [outer[0], values, outer[1]]
    )

"""``metric="learn"`` and ``bandwidth="learn"``: a transform that grows in stages.

A stage is kept only if it lowers the validation loss by one standard error.
"""

from collections.abc import Callable
from math import isqrt
from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from .._arrays import FLOAT32, FLOAT64, HostArray, Index
from .._operator import Budget
from .._transforms import FeatureExpansion, PiecewiseLinearTransform, ScaleTransform
from .._uncertainty import ProbabilityLink
from ..kernels import DistanceKernel, build_kernel_with_transform
from .cross_validation import SelectionData, compute_standard_error
from .metric_optimizer import LearningSet, MetricOptimizer, MetricState, Schedule
from .warps import PIECE_COUNT, WarpBasis

_MAX_SAMPLES, _MAX_SAMPLE_BYTES = 20_000, 2**26
_VALIDATION_BLOCK_SIZE = 1000
_BYTES_PER_BATCH_ENTRY = 128  # two batches at a time, each with eight float64 matrices
_SMALL_SIZE = 2000  # up to which a last stage also trains on the validation samples
_MAX_SHARED_UNIT_RATIO = 10  # of the largest standard deviation to the median
MAX_OUTPUTS, _MAX_MIXED_FEATURES = 32, 256

_SCHEDULES = {
    "overall": Schedule(10, 200, learning_rate_scale=4),
    "scales": Schedule(40, 250),
    "slopes": Schedule(40, 300),
    "mixing": Schedule(70, 400),
    "refit": Schedule(100, 500),
}


type LearnedMetric = tuple[DistanceKernel, bool, HostArray]
"""The kernel, whether only a single bandwidth was learned, and the importances."""


class _ValidatedState(NamedTuple):
    state: MetricState
    losses: HostArray
    groups: Index | None

    def choose_better(
        self, other: _ValidatedState, standard_errors: float = 1
    ) -> _ValidatedState:
        """Return ``other`` if it wins by that many standard errors, else ``self``."""
        gains = self.losses - other.losses
        if len(gains) < 2:
            return self
        # Without noise a few samples dominate, and any gain is one standard error.
        is_halved = other.losses.sum() < self.losses.sum() / 2
        is_significant = gains.sum() > standard_errors * compute_standard_error(
            gains, self.groups
        )
        return other if is_significant or is_halved else self


def draw_learning_indices(data: SelectionData, rng: np.random.Generator) -> Index:
    """Return the samples to learn a metric from, in random order."""
    operator = data.kernel_operator
    memory = min(operator.budget["features"] // 4, _MAX_SAMPLE_BYTES)
    size = min(_MAX_SAMPLES, max(memory // operator.row_bytes, 500))
    return rng.permutation(len(operator))[:size]


def reduce_outputs(targets: HostArray) -> HostArray:
    """Return at most ``MAX_OUTPUTS`` combinations, which carry most of the loss."""
    if targets.shape[1] <= MAX_OUTPUTS:
        return targets
    left, values, _ = randomized_svd(
        targets, min(MAX_OUTPUTS, len(targets)), random_state=0
    )
    return np.asarray(left * values)


def draw_learning_set(
    data: SelectionData,
    learns_warps: bool,
    seed: int,
    expansion: FeatureExpansion | None,
) -> LearningSet:
    """Return a random subsample, split for validation by whole groups."""
    operator = data.kernel_operator
    if operator.is_sparse:
        raise ValueError(
            'metric="learn" and bandwidth="learn" require dense X, but X is sparse. '
            'Use bandwidth="cv".'
        )
    backend, rng = operator.backend, np.random.default_rng(seed)
    indices = draw_learning_indices(data, rng)
    validation_count = len(indices) // (3 if len(indices) <= _SMALL_SIZE else 4)
    groups = data.groups
    if groups is not None:
        ranks = rng.permutation(groups.max() + 1)[groups[indices]]
        indices, ranks = indices[np.argsort(ranks, kind="stable")], np.sort(ranks)
        groups = groups[indices]
        boundaries = np.flatnonzero(np.diff(ranks)) + 1
        validation_count = int(
            min(boundaries, key=lambda each: abs(each - validation_count), default=0)
        )

    X = backend.to_host(operator.read_samples(indices))
    feature_range = data.feature_range
    if expansion:
        indicator_range = np.tile([[0], [1]], expansion.derived.values.shape[1])
        feature_range = np.hstack(
            [feature_range[:, expansion.numeric], indicator_range]
        )
        X = expansion(X, np)
    targets = reduce_outputs(data.targets[indices])
    task = data.task if data.targets.shape[1] <= MAX_OUTPUTS else "regression"
    targets = targets / (np.sqrt(np.mean(targets**2)) or 1)
    weights = backend.to_host(operator.ridge.weights)[indices] / data.median_weight
    basis = WarpBasis(X, feature_range, learns_warps)
    return LearningSet(
        basis,
        targets,
        weights.clip(1e-12, 1e12),
        task,
        groups,
        validation_count,
        expansion,
    )


def learn_metric(
    samples: LearningSet,
    kernel: DistanceKernel,
    budget: Budget,
    alpha_range: tuple[float, float],
    learns_warps: bool,
    seed: int,
    progress_callback: Callable[[], None],
) -> LearnedMetric:
    """Return the tuned kernel. ``alpha_range`` is for a sample of median weight."""
    basis, n = samples.basis, len(samples.targets)
    dtype = FLOAT32 if kernel.has_cusp and n > _SMALL_SIZE else FLOAT64
    optimizer = MetricOptimizer(
        samples, kernel.formula, budget.backend, dtype, alpha_range, progress_callback
    )
    block_size = min(
        _SMALL_SIZE if n <= _SMALL_SIZE else _VALIDATION_BLOCK_SIZE,
        isqrt(budget.total // 64),
    )
    groups = (
        None if samples.groups is None else samples.groups[: samples.validation_count]
    )

    def get_budgeted_schedule(stage: str) -> Schedule:
        schedule = _get_schedule(stage, len(basis.knots))
        max_batch_size = isqrt(budget.total // _BYTES_PER_BATCH_ENTRY)
        return schedule._replace(batch_size=min(schedule.batch_size, max_batch_size))

    def train_stage(state: MetricState, stage: str) -> MetricState:
        return optimizer.optimize_state(
            state,
            np.arange(samples.validation_count, n),
            get_budgeted_schedule(stage),
            seed + list(_SCHEDULES).index(stage),
        )

    def validate_state(state: MetricState) -> _ValidatedState:
        residuals = optimizer.compute_validation_residuals(state, block_size)
        return _ValidatedState(state, _compute_losses(samples, residuals), groups)

    initial = defaults = {"overall": np.zeros(()), "alpha": np.log(np.array(0.03))}
    raw, first, *others = _create_initial_heights(
        basis, learns_warps, 1 if kernel.pairing == "cityblock" else 2
    )
    best = validate_state(train_stage(MetricState(first, initial), "overall"))
    for heights in others:
        best = best.choose_better(
            validate_state(best.state._replace(initial_heights=heights))
        )
    for stage, shape in _get_stage_shapes(len(basis.knots), learns_warps).items():
        defaults = defaults | {stage: np.zeros(shape)}
        trial = best.state._replace(parameters=defaults | best.state.parameters)
        best = best.choose_better(validate_state(train_stage(trial, stage)))

    # Features of similar spread may share a meaningful unit, as pixels do.
    isotropic, deviations = (
        validate_state(train_stage(MetricState(raw, initial), "overall")),
        basis.compute_deviations(raw),
    )
    if deviations.any() and deviations.max() > _MAX_SHARED_UNIT_RATIO * np.median(
        deviations[deviations > 0]
    ):
        state = best.choose_better(isotropic, standard_errors=1.5).state
    else:
        state = isotropic.choose_better(best, standard_errors=1.5).state
    if "scales" not in state.parameters:
        state = state._replace(parameters=initial)
    elif n <= _SMALL_SIZE:
        state = optimizer.optimize_state(
            state, np.arange(n), get_budgeted_schedule("refit"), seed
        )
    return _export_metric(kernel, samples, state, learns_warps)


def count_steps(samples: LearningSet, learns_warps: bool) -> int:
    """Return about how many optimizer steps :func:`learn_metric` takes."""
    feature_count = len(samples.basis.knots)
    stages = ["overall", *_get_stage_shapes(feature_count, learns_warps), "overall"]
    return sum(_get_schedule(stage, feature_count).step_count for stage in stages)


def _get_schedule(stage: str, feature_count: int) -> Schedule:
    """With many features, the scales start smaller and need more and longer steps."""
    schedule = _SCHEDULES[stage]
    factor = max(feature_count / 25, 1) if stage == "scales" else 1
    return schedule._replace(
        step_count=int(min(factor**0.5, 2) * schedule.step_count),
        learning_rate_scale=min(factor, 3) * schedule.learning_rate_scale,
    )


def _get_stage_shapes(
    feature_count: int, learns_warps: bool
) -> dict[str, tuple[int, int]]:
    """Return the shape of the parameters that each stage adds."""
    shapes = {"scales": (feature_count, 1)}
    if learns_warps:
        shapes["slopes"] = (feature_count, PIECE_COUNT)
        if 1 < feature_count <= _MAX_MIXED_FEATURES:
            shapes["mixing"] = (feature_count, feature_count)
    return shapes


def _compute_losses(samples: LearningSet, residuals: HostArray) -> HostArray:
    """Return the validation samples' weighted squared errors, or log losses."""
    targets, weights = (
        samples.targets[: len(residuals)],
        samples.weights[: len(residuals)],
    )
    lowest, code_range = (
        samples.targets.min(axis=0),
        np.ptp(samples.targets, axis=0).max(),
    )
    if samples.task == "regression" or not (len(residuals) and code_range):
        return np.asarray(weights * (residuals**2).mean(axis=1))
    labels = (targets - lowest) / code_range
    scores = 2 * (labels - residuals / code_range) - 1
    link = ProbabilityLink.fit(scores, labels, weights, samples.task)
    return np.asarray(weights * link.compute_log_losses(scores, labels))


def _create_initial_heights(
    basis: WarpBasis, learns_warps: bool, norm_order: int
) -> list[HostArray]:
    """Return transforms to start from, each with a mean distance of about 1.

    The first keeps the given units. The others do not depend on them: standardized,
    scaled by range, half way to ranks, and standardized with outliers left in place.
    """

    def standardize_heights(heights: HostArray) -> HostArray:
        return _divide_rows(heights, basis.compute_deviations(heights))

    widths = basis.robust_widths
    by_range = _divide_rows(widths, widths.sum(axis=1))
    starts = [widths / (widths.max() or 1), standardize_heights(by_range), by_range]
    if learns_warps:
        starts.append(standardize_heights(np.sqrt(by_range * (basis.masses + 1e-3))))
    if (widths != basis.widths).any():
        starts.append(
            standardize_heights(_divide_rows(basis.widths, basis.widths.sum(axis=1)))
        )
    norms = [
        2**0.5 * np.linalg.norm(basis.compute_deviations(each), norm_order)
        for each in starts
    ]
    return [each / (norm or 1) for each, norm in zip(starts, norms, strict=True)]


def _divide_rows(heights: HostArray, divisors: HostArray) -> HostArray:
    return np.asarray(heights / np.where(divisors > 0, divisors, 1)[:, None])


def _export_metric(
    kernel: DistanceKernel, samples: LearningSet, state: MetricState, learns_warps: bool
) -> LearnedMetric:
    basis, heights, mixing = samples.basis, state.heights, state.mixing
    deviations = basis.compute_deviations(heights)
    if mixing is not None:
        deviations *= np.linalg.norm(mixing, axis=1)
    slopes = heights / np.diff(basis.knots)
    with np.errstate(divide="ignore"):  # an infinite bandwidth drops a feature
        transform = (
            PiecewiseLinearTransform.from_slopes(basis.knots, slopes, mixing)._replace(
                expansion=samples.expansion
            )
            if learns_warps
            else ScaleTransform(1 / slopes[:, 0])
        )
    return (
        build_kernel_with_transform(type(kernel), transform),
        "scales" not in state.parameters,
        deviations / (deviations.sum() or 1),
    )

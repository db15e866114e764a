"""``alpha="auto"``: the default ridge, unless a larger one is significantly better.

It runs in every default fit, so it uses few Cholesky factorizations: it increases
alpha by factors of 10, and adds subsamples only while the comparison is undecided.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from math import isqrt, log10

import numpy as np

from .._arrays import FLOAT32, FLOAT64, HostArray, Index
from .._linalg import make_projection_function, partition_by_random_projection
from .._operator import Operator
from .cross_validation import (
    MAX_FULL_SIZE,
    SUBSAMPLE_SIZE,
    SelectionData,
    Subsample,
    SubsampleScorer,
    compute_standard_error,
    draw_subsamples,
)

DEFAULT_AUTO_RANGE = 0.01, np.inf

_MIN_SIZE = 20  # below which a standard error means little

# Relative to the kernel's diagonal times the median weight.
_MIN_CANDIDATE, _MAX_CANDIDATE = 0.01, 100

_SUBSAMPLES_PER_ROUND = (4, 8, 12)
_FLAT_TOLERANCE = 2e-3  # a smaller relative rise of the loss does not end the search
_FLOAT32_FROM_SIZE = 150

# No more subsamples are drawn once the gain lies outside these standard errors.
_UNDECIDED_GAINS = -1, 2.5


def scale_auto_range(
    alpha_range: tuple[float, float], weights: HostArray
) -> tuple[float, float]:
    """Lower the range with weights that average below 1, as when they sum to 1."""
    mean = float(weights / weights.sum() @ weights)  # tiny weights do not count
    if mean >= 0.95:
        return alpha_range
    return float(f"{alpha_range[0] * mean:.1g}"), alpha_range[1] * mean


def choose_auto_alpha(data: SelectionData, alpha_range: tuple[float, float]) -> float:
    """Return the range's lower end, unless an alpha beats it by a standard error."""
    baseline, operator, counts = alpha_range[0], data.operator, data.replicate_counts
    subsample_size = _compute_subsample_size(operator)
    if (
        len(operator) if counts is None else counts.sum()
    ) < _MIN_SIZE or subsample_size < _MIN_SIZE:
        return baseline
    try:
        for exponents, losses, groups in _iter_loss_curves(
            data, alpha_range, subsample_size
        ):
            if len(losses) < 2:
                return baseline
            totals = [float(each.sum()) for each in losses]
            best = totals.index(min(totals[1:]), 1)
            exponent = exponents[best] + _locate_minimum(totals[best - 1 : best + 2])
            gain = totals[0] - totals[best]
            error = compute_standard_error(losses[0] - losses[best], groups)
            if not _UNDECIDED_GAINS[0] * error < gain < _UNDECIDED_GAINS[1] * error:
                break
    except np.linalg.LinAlgError:  # an indefinite kernel, or one that overflows
        return baseline
    if not gain > error:
        return baseline
    return min(float(f"{baseline * 10.0**exponent:.1g}"), alpha_range[1])


def _compute_subsample_size(operator: Operator) -> int:
    """Return the largest size at which all subsamples fit in half of the budget."""
    memory, workers = operator.budget.total // 2, operator.backend.hardware.workers
    matrix_count = sum(_SUBSAMPLES_PER_ROUND) + 3 * workers
    return min(
        SUBSAMPLE_SIZE,
        isqrt(memory // (8 * matrix_count)),
        memory // (4 * workers * operator.row_bytes + 1),
    )


def _iter_loss_curves(
    data: SelectionData, alpha_range: tuple[float, float], subsample_size: int
) -> Iterator[tuple[list[int], list[HostArray], Index | None]]:
    """Yield, on more and more subsamples, exponents, losses and the samples' groups.

    Each alpha is the baseline times 10 to an exponent. The losses are per scored
    sample, for each alpha up to the first that is worse than the one before.
    """
    operator, scored = data.operator, np.empty(0, np.intp)
    scorers: list[SubsampleScorer] = []
    known: dict[int, list[HostArray]] = defaultdict(list)

    def score_subsample(alpha: float, scorer: SubsampleScorer) -> HostArray:
        is_well_conditioned = scorer.max_diagonal < 1000 * alpha < 1e9
        dtype = (
            FLOAT32
            if is_well_conditioned and len(operator) >= _FLOAT32_FROM_SIZE
            else FLOAT64
        )
        return np.asarray(scorer.compute_losses(alpha, dtype).sum(axis=1))

    for subsamples in _iter_subsample_rounds(data, subsample_size):
        with np.errstate(over="ignore", invalid="ignore"):
            scorers += operator.backend.map(
                partial(SubsampleScorer, data, operator), subsamples
            )
        scored = np.concatenate([scored, *(each.scored_indices for each in subsamples)])
        exponents = _list_exponents(
            scorers[0].kernel_scale * data.measurement_weight / data.median_weight,
            alpha_range,
        )
        losses: list[HostArray] = []
        for exponent in exponents:
            score = partial(score_subsample, alpha_range[0] * 10.0**exponent)
            known[exponent] += operator.backend.map(
                score, scorers[len(known[exponent]) :]
            )
            losses.append(np.concatenate(known[exponent]) * data.is_scorable[scored])
            if (
                exponent - 1 in exponents
                and losses[-1].sum() >= (1 + _FLAT_TOLERANCE) * losses[-2].sum()
            ):
                break
        yield (exponents, losses, None if data.groups is None else data.groups[scored])


def _iter_subsample_rounds(
    data: SelectionData, subsample_size: int
) -> Iterator[list[Subsample]]:
    operator, n = data.operator, len(data.operator)
    if data.groups is None and n <= subsample_size:
        yield [Subsample(np.arange(n), n)]
        return
    rng = np.random.default_rng(0)
    max_full_size = MAX_FULL_SIZE * subsample_size // SUBSAMPLE_SIZE
    if data.groups is None and n <= max_full_size:
        # Local blocks score every sample, at a fraction of one factorization's cost.
        project = make_projection_function(operator, rng)
        partition = partition_by_random_projection(
            np.arange(n), subsample_size, project, operator.backend, rng
        )
        yield [
            Subsample(operator.backend.to_host(each), len(each))
            for each in partition.batches
        ]
        return
    for count in _SUBSAMPLES_PER_ROUND[: 1 if n <= max_full_size else None]:
        yield draw_subsamples(
            data, count, rng, subsample_size / SUBSAMPLE_SIZE, max_full_size
        )


def _list_exponents(kernel_scale: float, alpha_range: tuple[float, float]) -> list[int]:
    """Return 0, and the powers of 10 that take the baseline to a useful ridge."""
    baseline, highest = alpha_range
    if not 0 < kernel_scale < np.inf:
        return []
    first = max(round(log10(_MIN_CANDIDATE * kernel_scale / baseline)), 1)
    last = round(log10(min(_MAX_CANDIDATE * kernel_scale, highest) / baseline))
    return [0, *range(first, last + 1)] if first <= last else []


def _locate_minimum(values: list[float]) -> float:
    """Return the vertex of a parabola through (-1, 0, 1), to the nearest half."""
    if len(values) < 3:
        return 0
    left, middle, right = values
    return float(
        np.clip(round((left - right) / (left + right - 2 * middle or 1)) / 2, -0.5, 0.5)
    )

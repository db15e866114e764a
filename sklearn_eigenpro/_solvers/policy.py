"""Chooses a solver, and a fallback: more precision, larger blocks, a factorization.

The last resort is a larger ridge. These functions are pure, and each fallback is
monotone, so a solve terminates.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, log
from operator import attrgetter
from typing import Literal, NamedTuple

from .._operator import DOUBLE, SINGLE, Precision
from .records import STAGNATION_EPOCH_COUNT
from .refinement import MIN_REFINEMENT_GAIN, ResidualStatus
from .registry import SOLVER_TYPES

# One factorization serves every output, while each adds to the cost of every epoch.
_DIRECT_SAMPLES_PER_OUTPUT = 50
_FLOAT32_EXTRA_FRACTION = 1 / 3  # of the size up to which a float64 solve is fastest
_SAMPLES_PER_EPOCH = 200  # a direct solve costs about n / 200 epochs

# By dimension: the sizes from which the tree wins, with a good preconditioner or any.
_MIN_TREE_SIZES = {1: (10_000, 10_000), 2: (6000, 25_000), 3: (25_000, 200_000)}
# By dimension: a block solve costs about n over this many tree epochs.
_SAMPLES_PER_TREE_EPOCH = {1: 1000, 2: 3000, 3: 15_000}

_MAX_EPOCHS, _MIN_REMAINING_EPOCHS = 60, 10  # beyond which a solve counts as slow
_GROWTH_FACTORS = (4, 12)
_MIN_SIZE_TO_PREFER_GROWTH = 20_000

# Relative residuals.
_DIVERGED_RESIDUAL = 3  # only ill-conditioned solves exceed it
_USABLE_RESIDUAL = 1e-2  # such a model is better than one with a larger ridge
_ACCURATE_RESIDUAL = 1e-3  # a singular matrix can pass Cholesky, and leave more

# As fractions of the kernel's diagonal.
_FALLBACK_ALPHAS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-4)
_SPLINE_FALLBACK_ALPHAS = tuple(10.0**exponent for exponent in range(-13, -5))
_MAX_DENSE_SPLINE_SIZE = 10_000
_STABLE_RIDGE, _NEGLIGIBLE_RIDGE = 1e-7, 1e-15

type FailureReason = Literal[
    "error", "residual_gap", "rounding", "slow", "diverged", "stalled"
]


@dataclass(frozen=True)
class SolverConfig:
    """The settings of one run of a solver."""

    method: str
    precision: Precision
    """The lowest precision that it may use."""
    fallback_alpha: float = 0.0
    """A ridge in place of the requested one, as a fraction of the kernel's diagonal."""
    allows_direct: bool = False
    """Whether a factorization may follow."""
    growth: int = 1

    @property
    def is_direct(self) -> bool:
        return SOLVER_TYPES[self.method].is_direct


class SolverConstraints(NamedTuple):
    """What the parameters and the hardware allow."""

    solver: str
    sample_count: int
    output_count: int
    max_direct_size: int
    precisions: Sequence[Precision]
    """In increasing order."""
    positive_definite: bool
    allows_growth: bool
    """Whether the sizes are left to the solver."""
    tree_dimension: int
    """The number of coordinates if a tree can be used, and otherwise 0."""
    has_good_tree_preconditioner: Callable[[], bool]
    is_within_budget: Callable[[SolverConfig], bool]
    """Whether the unexpanded budget holds a configuration, for one output."""
    can_allocate: Callable[[SolverConfig], bool]
    """Whether the fully expanded budget holds it, for all outputs."""
    is_rough_spline: bool = False


class IterationStats(NamedTuple):
    """The result of an epoch. One that raised an error has an infinite residual."""

    residual: float = inf
    objective_decrease: float = 0.0
    """It shrinks steadily, even where the residual does not."""
    status: ResidualStatus = "tracked"
    remaining_factor: float = 1.0
    """The factor by which the residual must still fall."""
    precision: Precision = SINGLE
    """The lowest precision that has been used."""
    has_numerical_breakdown: bool = False
    stagnation_epoch_count: int = STAGNATION_EPOCH_COUNT
    min_ridge: float = 0.0
    """As a fraction of the kernel's diagonal."""


def choose_first_config(constraints: SolverConstraints) -> SolverConfig:
    """Return the requested method, or the one that should be fastest."""
    tree = SolverConfig("tree", DOUBLE)
    if constraints.solver != "tree":
        uses_tree = _is_tree_faster(constraints) and constraints.can_allocate(tree)
        return tree if uses_tree else _choose_dense_config(constraints)
    if not constraints.tree_dimension:
        raise ValueError(
            'solver="tree" requires a smooth kernel of the Euclidean distance, up to '
            'three dense features, and NumPy with Numba. Use solver="auto".'
        )
    return tree


def choose_next_config(
    config: SolverConfig,
    history: Sequence[IterationStats],
    constraints: SolverConstraints,
) -> SolverConfig | None:
    """Return ``config`` to continue, another to switch to it, or None to stop."""
    reason, last = _diagnose_failure(config, history, constraints), history[-1]
    if reason is None:
        return config
    if config.method == "tree":
        # With tol=0 nothing remains, and an accurate solve must not fall back.
        is_solved = not last.remaining_factor and last.residual <= _ACCURATE_RESIDUAL
        # Rounding limits an interpolating spline, and is no better in dense sums.
        if (
            constraints.is_rough_spline
            and constraints.sample_count > _MAX_DENSE_SPLINE_SIZE
            and (config.fallback_alpha or last.min_ridge < _NEGLIGIBLE_RIDGE)
        ):
            alphas = [
                each
                for each in _SPLINE_FALLBACK_ALPHAS
                if each > max(2 * last.min_ridge, config.fallback_alpha)
            ]
            best = min(each.residual for each in history)
            if (
                last.residual > _ACCURATE_RESIDUAL
                and alphas
                and (reason != "slow" or last.residual > best)
            ):
                return replace(config, fallback_alpha=alphas[0])
        elif constraints.solver != "tree" and not is_solved:
            return _choose_dense_config(constraints)
        return config if reason == "slow" else None
    fallbacks = (
        _iter_direct_fallbacks(config, last, constraints)
        if config.is_direct
        else _iter_iterative_fallbacks(config, reason, last, constraints)
    )
    for fallback in fallbacks:
        if fallback != config and (
            constraints.solver == "direct" or constraints.can_allocate(fallback)
        ):
            return fallback
    return None if reason in ("error", "residual_gap", "stalled") else config


def _is_tree_faster(constraints: SolverConstraints) -> bool:
    at_best, at_worst = _MIN_TREE_SIZES.get(constraints.tree_dimension, (inf, inf))
    size = constraints.sample_count
    return size >= at_worst or (
        size >= at_best and constraints.has_good_tree_preconditioner()
    )


def _choose_dense_config(constraints: SolverConstraints) -> SolverConfig:
    lowest, highest = constraints.precisions[0], constraints.precisions[-1]
    if constraints.solver == "direct":
        return SolverConfig("cholesky", highest)
    if constraints.solver != "auto":
        return SolverConfig(constraints.solver, lowest)
    excess = constraints.sample_count - constraints.max_direct_size
    if (
        excess
        <= _FLOAT32_EXTRA_FRACTION * constraints.max_direct_size
        + _DIRECT_SAMPLES_PER_OUTPUT * constraints.output_count
    ):
        # A float32 factor takes half the time, which outweighs refining a large one.
        config = SolverConfig(
            "cholesky", max(lowest, SINGLE) if excess > 0 else highest
        )
        if constraints.is_within_budget(config) and constraints.can_allocate(config):
            return config
    return SolverConfig("block", lowest, allows_direct=True)


def _iter_direct_fallbacks(
    config: SolverConfig, last: IterationStats, constraints: SolverConstraints
) -> Iterator[SolverConfig]:
    highest = constraints.precisions[-1]
    yield replace(config, precision=highest)
    if config.method == "eigh" or (
        config.precision == highest and last.residual <= _ACCURATE_RESIDUAL
    ):
        return
    # Beyond a few thousand samples an eigendecomposition is the last resort.
    is_small = constraints.sample_count <= constraints.max_direct_size
    if is_small or constraints.solver == "direct" or not constraints.positive_definite:
        yield replace(config, method="eigh", precision=highest)
    if constraints.solver == "auto":
        yield replace(config, method="block", precision=highest)


def _iter_iterative_fallbacks(
    config: SolverConfig,
    reason: FailureReason,
    last: IterationStats,
    constraints: SolverConstraints,
) -> Iterator[SolverConfig]:
    highest, is_block = constraints.precisions[-1], config.method == "block"
    if reason == "residual_gap":
        yield from (
            replace(config, precision=each)
            for each in constraints.precisions
            if each > last.precision
        )
    if reason != "slow" and config.precision.dtype != highest.dtype:
        yield replace(config, precision=highest)
    # Larger blocks cannot help where rounding has truncated the present ones.
    can_grow = (
        constraints.allows_growth and is_block and not last.has_numerical_breakdown
    )
    larger = [
        replace(config, growth=growth)
        for growth in _GROWTH_FACTORS
        if can_grow and reason in ("slow", "diverged") and growth > config.growth
    ]
    is_singular = last.has_numerical_breakdown and last.min_ridge < _NEGLIGIBLE_RIDGE
    direct = [SolverConfig("cholesky", highest, config.fallback_alpha)] * (
        config.allows_direct and not is_singular
    )
    yield from (
        larger + direct
        if constraints.sample_count > _MIN_SIZE_TO_PREFER_GROWTH
        else direct + larger
    )
    # Only exact steps amplify rounding errors, which a ridge then bounds.
    is_far = is_singular and last.remaining_factor > 100
    is_unusable = last.residual > (_ACCURATE_RESIDUAL if is_far else _USABLE_RESIDUAL)
    if is_block and is_unusable and reason in ("diverged", "residual_gap", "stalled"):
        yield from (
            replace(
                config, fallback_alpha=alpha, allows_direct=constraints.solver == "auto"
            )
            for alpha in _FALLBACK_ALPHAS
            if alpha > 2 * last.min_ridge
        )


def _diagnose_failure(
    config: SolverConfig,
    history: Sequence[IterationStats],
    constraints: SolverConstraints,
) -> FailureReason | None:
    last, residuals = history[-1], [stats.residual for stats in history]
    previous = residuals[-2] if len(history) > 1 else 1.0
    if last.residual == inf:
        return "error"
    if config.is_direct:
        return None if last.residual < previous / MIN_REFINEMENT_GAIN else "stalled"
    if last.status != "tracked":
        return "residual_gap" if last.status == "residual_gap" else None
    is_useless = last.residual > _DIVERGED_RESIDUAL or (
        not last.objective_decrease and last.residual > _USABLE_RESIDUAL
    )
    if is_useless and (last.has_numerical_breakdown or config.fallback_alpha):
        return "diverged"
    if _has_stalled(history, last.stagnation_epoch_count):
        return "stalled"
    if config.method == "tree":
        limit = (
            constraints.sample_count
            / _SAMPLES_PER_TREE_EPOCH[constraints.tree_dimension]
        )
        return "slow" if _is_tree_slow(history, min(limit, _MAX_EPOCHS)) else None
    if config.method != "block":
        return None
    # With a stable ridge, a high initial residual is normal and does come down.
    if _has_diverged(
        residuals, 2 * STAGNATION_EPOCH_COUNT if last.min_ridge >= _STABLE_RIDGE else 3
    ):
        return "diverged"
    is_slow = len(history) > 2 and last.residual > residuals[-3] / 2
    if config.precision.dtype != constraints.precisions[-1].dtype and (
        (is_slow and last.has_numerical_breakdown) or _has_diverged(residuals, 3)
    ):
        return "rounding"
    limit = _MAX_EPOCHS
    if config.allows_direct:
        limit = min(limit, constraints.sample_count // _SAMPLES_PER_EPOCH)
    remaining = _estimate_remaining_epochs(history)
    return (
        "slow" if remaining > max(limit - len(history), _MIN_REMAINING_EPOCHS) else None
    )


def _estimate_remaining_epochs(history: Sequence[IterationStats]) -> float:
    """Extrapolate from the objective decreases, which fall as the residual squared."""
    last = history[-1]
    if len(history) < 3 or last.remaining_factor <= 1 or not last.objective_decrease:
        return 0
    ratio = history[-3].objective_decrease / last.objective_decrease
    return 4 * log(last.remaining_factor) / log(ratio) if ratio > 1 else inf


def _is_tree_slow(history: Sequence[IterationStats], epoch_limit: float) -> bool:
    """Return whether more than ``epoch_limit`` epochs remain, at the rate so far."""
    reduction = 1 / min(stats.residual for stats in history)
    if reduction <= 1:  # a residual may rise at first, so large solves get a few epochs
        return len(history) > epoch_limit / (
            10 if reduction > 1 / _DIVERGED_RESIDUAL else 30
        )
    return (
        len(history) * log(max(history[-1].remaining_factor, 1)) / log(reduction)
        > epoch_limit
    )


def _has_diverged(residuals: list[float], epoch_count: int) -> bool:
    """Return whether the residual has stayed far above 1 for ``epoch_count`` epochs."""
    recent = residuals[-epoch_count:]
    return (
        len(recent) == epoch_count
        and min(recent) > _DIVERGED_RESIDUAL
        and recent[-1] > recent[0] / 2
    )


def _has_stalled(history: Sequence[IterationStats], epoch_count: int) -> bool:
    """Require the objective to stall too, as residuals oscillate while converging."""
    if len(history) <= 2 * epoch_count:
        return False
    earlier, recent = history[-2 * epoch_count : -epoch_count], history[-epoch_count:]
    return not recent[-1].objective_decrease or all(
        min(map(measure, recent)) >= 0.99 * min(map(measure, earlier))
        for measure in (attrgetter("residual"), attrgetter("objective_decrease"))
    )

"""The block solver's sizes, chosen from a cost model and the memory budget.

The factors and exponents are fitted to timings, which changed little when a size was
halved or doubled.
"""

from math import isqrt, sqrt
from typing import NamedTuple

from .._arrays import FLOAT64
from .._linalg import CANDIDATES_PER_PIVOT
from .._operator import Budget, Operator
from .records import SolverOptions

_MIN_BLOCK_SIZE = 32

_MAX_CONJUGATION_DEPTH = 10

# Larger blocks save epochs only slowly, so they stay well under the kernel's cost.
_BLOCK_SIZE_FACTOR = 5.5  # times sqrt(n), at the typical cost per entry
_TYPICAL_FLOPS_PER_ENTRY = 130
_MAX_LOW_DIMENSION = 4  # neighborhoods then have small boundaries, so can be small


class BlockSizes(NamedTuple):
    batch_size: int
    subsample_size: int
    stack_size: int
    """The number of blocks that are factored together."""
    prefetch_count: int
    """The number of stacks that are factored ahead of the sweep."""
    conjugation_depth: int
    """The number of earlier directions to which a new one is made A-conjugate."""


def choose_block_sizes(
    operator: Operator, options: SolverOptions, output_count: int
) -> BlockSizes:
    """Return the requested sizes, or the closest to optimal that fit the budget."""
    n, budget, itemsize = len(operator), operator.budget, operator.dtype.itemsize
    hardware = operator.backend.hardware
    optimal_batch_size, optimal_subsample_size = _estimate_optimal_sizes(
        operator, output_count, options.growth
    )

    # Blocks in the sweep, blocks being factored, and the subsample's factor.
    max_entries = budget["blocks"] // itemsize
    max_size = isqrt(
        max_entries
        // _count_block_entries(1, 1, prefetch_count=min(hardware.workers, 2))
    )
    batch_size = options.batch_size or min(optimal_batch_size, max_size)
    if not options.batch_size and operator.estimate_cost(output_count).caches_panels:
        # An uncached panel is evaluated twice, but very small blocks cost even more.
        max_cached_size = 5 * budget["panel"] // (4 * n * itemsize)
        batch_size = min(batch_size, max(max_cached_size, batch_size // 2))

    subsample_size = _get_requested_subsample_size(options)
    if subsample_size is None:
        max_cached_rank = budget["features"] // (n * itemsize)
        if options.growth > 1:  # it then exceeds the blocks, and has its own limit
            max_size = isqrt(budget["features"] // (itemsize * CANDIDATES_PER_PIVOT))
        subsample_size = min(optimal_subsample_size, max_size, n // 4)
        subsample_size = min(subsample_size, max(max_cached_rank, subsample_size // 2))
    batch_size, subsample_size = min(batch_size, n), min(subsample_size, n)

    prefetch_count = hardware.workers
    while (
        prefetch_count > 1
        and _count_block_entries(batch_size, subsample_size, prefetch_count)
        > max_entries
    ):
        prefetch_count -= 1
    # A stack in use, the next one, and the products that factor it.
    stack_size = (max_entries - subsample_size**2) // (
        batch_size * (3 * batch_size + 2 * subsample_size)
    )
    stack_size = min(max(stack_size, 1), hardware.stacked_blocks)
    conjugation_depth = min(
        max(budget["directions"] // (16 * n * output_count), 2), _MAX_CONJUGATION_DEPTH
    )
    return BlockSizes(
        batch_size, subsample_size, stack_size, prefetch_count, conjugation_depth
    )


def estimate_block_budget(operator: Operator, options: SolverOptions) -> int:
    """Return the smallest budget for the block solver, allowing for float64."""
    n, itemsize = len(operator), (options.dtype or FLOAT64).itemsize
    batch_size = min(options.batch_size or _MIN_BLOCK_SIZE, n)
    subsample_size = min(_get_requested_subsample_size(options) or _MIN_BLOCK_SIZE, n)
    return max(
        Budget.compute_min_total(
            "blocks",
            itemsize
            * _count_block_entries(batch_size, subsample_size, prefetch_count=1),
        ),
        Budget.compute_min_total(
            "features",
            itemsize * min(CANDIDATES_PER_PIVOT * subsample_size, n) * subsample_size,
        ),
    )


def _estimate_optimal_sizes(
    operator: Operator, output_count: int, growth: int
) -> tuple[int, int]:
    """Return the batch size m and the subsample size.

    They balance the factorizations, about n m² per epoch, against n²/2 kernel entries.
    """
    cost = operator.estimate_cost(output_count)
    base_size = _BLOCK_SIZE_FACTOR * sqrt(len(operator))
    if cluster := operator.backend.cluster:  # which distributes only the kernel
        base_size /= sqrt(3 * cluster.size)
    # An expensive kernel favors the subsample, which is excluded from the sweep.
    relative_cost = cost.flops_per_entry / _TYPICAL_FLOPS_PER_ENTRY
    batch_size, subsample_size = (
        0.85 * base_size * relative_cost ** (1 / 8),
        base_size / 2 * relative_cost ** (1 / 4),
    )
    if cost.dimension <= _MAX_LOW_DIMENSION:
        batch_size, subsample_size = 0.7 * batch_size, 0.35 * subsample_size
    hardware = operator.backend.hardware
    batch_size = int(
        min(max(batch_size, hardware.smallest_block), hardware.largest_block)
    )
    subsample_size = int(
        min(
            max(subsample_size, hardware.smallest_block / 2), hardware.largest_block / 2
        )
    )
    return int(batch_size * growth ** (1 / 4)), subsample_size * growth


def _get_requested_subsample_size(options: SolverOptions) -> int | None:
    """Return the smaller of subsample_size and n_components, which coincide here."""
    return min(
        (
            size
            for size in (options.subsample_size, options.n_components)
            if size is not None
        ),
        default=None,
    )


def _count_block_entries(
    batch_size: int, subsample_size: int, prefetch_count: int
) -> int:
    return (prefetch_count + 2) * batch_size * (
        batch_size + subsample_size
    ) + subsample_size**2

"""Chooses the implementation of the operator."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .._arrays import FLOAT64, HostArray, Index, InputMatrix
from ..kernels import Kernel
from .bordered import BorderedOperator
from .budget import Budget
from .cached import LOOKUP_FLOPS, CachedKernelOperator
from .context import KernelContext
from .hierarchical import TreeOperator
from .matrix_free import MatrixFreeOperator
from .precision import DOUBLE
from .projected import ProjectedOperator
from .protocol import DiagonalRegularizer, Operator
from .sharded import ShardedOperator
from .triangular import TriangularCacheOperator

_MAX_CACHE_FRACTION = 0.8  # of the budget

# The cost of evaluating an entry over that of reading it, from which caching pays.
_MIN_SPEEDUP, _MIN_SPEEDUP_FOR_TRIANGLE = 1.5, 6


class Workload(NamedTuple):
    """How a solver will use an operator, over repeated passes."""

    reserved_bytes: int | None = None
    """What a cached kernel must leave of the budget. None forbids caching."""
    has_many_epochs: bool = False
    """Whether a triangular cache may pay, and justify expanding an automatic budget."""
    error_tolerance: Callable[[], HostArray] | None = None
    """Requests tree summation, and returns the error norm allowed in each column."""


def build_operator(
    kernel: Kernel,
    X: InputMatrix,
    indices: Index,
    ridge: DiagonalRegularizer,
    budget: Budget,
) -> MatrixFreeOperator:
    """Return A on ``X[indices]`` in float64. Nothing is evaluated or copied yet."""
    source = KernelContext.from_samples(X, indices, kernel, budget).stream_rows(
        X, FLOAT64, indices
    )
    operator_type = ShardedOperator if budget.backend.cluster else MatrixFreeOperator
    return operator_type(source, DOUBLE, ridge)


def choose_implementation(operator: Operator, workload: Workload) -> Operator:
    """Return the same matrix as a tree, cached, in-memory or streamed operator."""
    if isinstance(operator, ProjectedOperator):
        inner = choose_implementation(operator.inner, workload)
        return (
            BorderedOperator(operator, inner)
            if workload.error_tolerance
            else operator.with_inner(inner)
        )
    if not isinstance(operator, MatrixFreeOperator):
        return operator
    if workload.error_tolerance:
        return TreeOperator(operator.to_memory(), workload.error_tolerance)
    if operator.budget.is_streaming:
        return operator
    operator, backend = operator.to_memory(), operator.backend
    if (
        workload.reserved_bytes is None
        or backend.cluster
        or not backend.hardware.on_host
    ):
        return operator

    with suppress(MemoryError):  # caching only saves time
        return _cache_kernel(
            operator, workload.reserved_bytes, workload.has_many_epochs
        )
    return operator


def _cache_kernel(
    operator: MatrixFreeOperator, reserved_bytes: int, has_many_epochs: bool
) -> Operator:
    """Cache the whole matrix within the budget, or else its triangle, if that pays."""
    budget, speedup = (
        operator.budget,
        operator.estimate_cost(1).flops_per_entry / LOOKUP_FLOPS,
    )

    def can_hold(size: int, budget: Budget) -> bool:
        return size <= min(
            _MAX_CACHE_FRACTION * budget.total, budget.total - reserved_bytes
        )

    size = len(operator) ** 2 * operator.dtype.itemsize
    if speedup > _MIN_SPEEDUP and can_hold(size, budget):
        return CachedKernelOperator(operator, budget.reserve_cached_kernel(size))
    size = TriangularCacheOperator.estimate_bytes(operator)
    if speedup < _MIN_SPEEDUP_FOR_TRIANGLE or not (
        has_many_epochs and operator.backend.hardware.has_tree_loops
    ):
        return operator
    required = max(int(size / _MAX_CACHE_FRACTION) + 1, size + budget.total // 2)
    budget = replace(
        budget,
        total=max(
            budget.total, min(budget.expand_to_available_memory().total, required)
        ),
    )
    return (
        TriangularCacheOperator(operator, budget.reserve_cached_kernel(size))
        if can_hold(size, budget)
        else operator
    )

"""Solves many small, independent systems, on threads, a GPU or a cluster."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._arrays import Array, DType, HostArray, Index, add_to_diagonal, split_range
from .._linalg import invert_stack
from .._operator import Budget, KernelContext, MatrixFreeOperator, TileEvaluator
from ..backends import Backend, Formula, Points
from ..kernels import Kernel

_MATRICES_PER_LEAF = 4  # with the temporaries of evaluating and factoring it
_MAX_MESSAGE_VALUES = 2**22


class Leaf(NamedTuple):
    """One system. Its arrays may be on the host or on the backend."""

    points: Points
    ridge: Array
    targets: Array


type LeafSolution = tuple[HostArray, HostArray]
"""The coefficients, and the residual that jitter leaves."""


class LeafSolver:
    """Factors a stack of leaves at a time. A cluster has one on each worker."""

    def __init__(
        self,
        backend: Backend,
        _rank: int,
        kernel: Kernel,
        formula: Formula | None,
        dtype: DType,
        max_bytes: int,
    ) -> None:
        self._backend = backend
        self._tiles = TileEvaluator(
            KernelContext(kernel, formula, Budget(backend, max_bytes)), dtype
        )

    def solve_leaves(self, leaves: list[Leaf]) -> list[LeafSolution]:
        return list(
            self.iter_solutions(
                leaves.__getitem__, [len(each.ridge) for each in leaves]
            )
        )

    def iter_solutions(
        self, load_leaf: Callable[[int], Leaf], sizes: Sequence[int]
    ) -> Iterator[LeafSolution]:
        backend, budget = self._backend, self._tiles.context.budget
        affordable = budget.total // (
            backend.hardware.workers * estimate_leaf_bytes(max(sizes, default=1))
        )
        stacks = split_range(
            len(sizes), min(backend.hardware.stacked_blocks, affordable)
        )
        return chain.from_iterable(
            backend.map(
                lambda stack: self._solve_stack(
                    [load_leaf(i) for i in range(stack.start, stack.stop)]
                ),
                stacks,
            )
        )

    def _solve_stack(self, leaves: list[Leaf]) -> list[LeafSolution]:
        """Smaller leaves are padded with an identity block."""
        backend, tiles, size = (
            self._backend,
            self._tiles,
            max(len(each.ridge) for each in leaves),
        )
        xp, context = backend.xp, tiles.context

        def pad_array(array: Array, shape: tuple[int, ...], value: float) -> Array:
            array = backend.to_device(array).astype(tiles.dtype, copy=False)
            if array.shape == shape:
                return array
            padded = xp.zeros(shape, tiles.dtype) + value
            padded[tuple(map(slice, array.shape))] = array
            return padded

        points = [
            each.points
            if context.points_backend.hardware.on_host
            else Points(*map(backend.to_device, vars(each.points).values()))
            for each in leaves
        ]
        ridges = [pad_array(each.ridge, (size,), 1) for each in leaves]

        def build_matrix(i: int) -> Array:
            matrix = pad_array(
                tiles.compute_principal_block(points[i], mirror=False), (size, size), 0
            )
            add_to_diagonal(matrix, ridges[i])
            return matrix

        diagonals = [
            pad_array(context.kernel.diagonal(X), (size,), 0) + ridge
            for X, ridge in zip(points, ridges, strict=True)
        ]
        inverses = invert_stack(
            backend,
            build_matrix,
            diagonals,
            [xp.zeros((size, 0), tiles.dtype)] * len(leaves),
        )
        solutions = []
        for (_, ridge, targets), inverse in zip(leaves, inverses, strict=True):
            coef = inverse.solve(pad_array(targets, (size, targets.shape[1]), 0))
            solutions.append(
                (
                    backend.to_host(coef)[: len(ridge)],
                    backend.to_host((inverse.jitter * coef.T).T)[: len(ridge)],
                )
            )
        return solutions


def estimate_leaf_bytes(size: int) -> int:
    return 8 * _MATRICES_PER_LEAF * size**2


def solve_leaves(
    operator: MatrixFreeOperator,
    leaves: list[Index],
    targets: HostArray,
    allows_cluster: bool = True,
) -> Iterator[LeafSolution]:
    """Yield the solution of A[leaf, leaf] a = targets[leaf], for each leaf in turn."""
    backend, ridge = operator.backend, operator.backend.to_host(operator.ridge.values)
    settings = operator.kernel, operator.formula, operator.dtype, operator.budget.total

    def load_leaf(i: int) -> Leaf:
        return Leaf(
            operator.load_points(leaves[i]), ridge[leaves[i]], targets[leaves[i]]
        )

    if not (allows_cluster and (cluster := backend.cluster)):
        yield from LeafSolver(backend, 0, *settings).iter_solutions(
            load_leaf, list(map(len, leaves))
        )
        return
    cluster.place(LeafSolver, *settings)
    message_size = _MAX_MESSAGE_VALUES // (
        len(leaves[0]) * (operator.row_bytes // 8 + targets.shape[1])
    )
    for chunk in split_range(len(leaves), cluster.size * min(max(message_size, 1), 64)):
        parts = np.array_split(np.arange(chunk.start, chunk.stop), cluster.size)
        yield from chain.from_iterable(
            cluster.call(
                "solve_leaves", [(list(map(load_leaf, part)),) for part in parts]
            )
        )

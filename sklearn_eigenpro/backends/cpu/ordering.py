"""Numba loops for the maximin ordering, and each point's nearest predecessors in it.

Importing this module imports Numba. A node of the tree is a row of ``nodes``, with the
start and stop of its points and its first child or -1, and a row of ``boxes``, with its
center and its radii. Points have shape (3, n_points). Distances are squared.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from ..._arrays import FLOAT64, HostArray
from .jit import compile_loop, inlined, make_input_type, make_output_type

_FLOAT_MATRIX, _INDEX_MATRIX = make_input_type(FLOAT64, 2), make_input_type(np.intp, 2)
_INDEX_VECTOR = make_input_type(np.intp, 1)


@cache
def compile_maximin_ranks() -> Callable[..., None]:
    """Compile ``rank_points(points, nodes, boxes, ratio, ranks)``.

    Each level takes points that are farther than its spacing from all earlier ones.
    The spacing shrinks by ``ratio``, so each point is nearly the farthest that remains.
    """

    def rank_points(
        points: HostArray,
        nodes: HostArray,
        boxes: HostArray,
        ratio: float,
        ranks: HostArray,
    ) -> None:
        n, rank = len(ranks), 0
        distances, remaining = np.full(n, np.inf), np.arange(n)
        stack = np.empty(len(nodes) + 1, np.intp)
        spacing = 4 * (boxes[0, 3] ** 2 + boxes[0, 4] ** 2 + boxes[0, 5] ** 2)
        while rank < n:
            count, farthest = 0, 0.0
            for i in remaining[: n - rank]:
                if distances[i] < spacing:
                    remaining[count], count = i, count + 1
                    farthest = max(farthest, distances[i])
                    continue
                ranks[i], rank = rank, rank + 1
                x, y, z = points[0, i], points[1, i], points[2, i]
                stack[0], size = 0, 1
                while size:
                    size -= 1
                    node = stack[size]
                    if _compute_box_distance(boxes, node, x, y, z) >= spacing:
                        continue
                    child = nodes[node, 2]
                    if child >= 0:
                        stack[size], stack[size + 1] = child, child + 1
                        size += 2
                        continue
                    for j in range(np.uintp(nodes[node, 0]), np.uintp(nodes[node, 1])):
                        distances[j] = min(
                            distances[j], _compute_distance(points, j, x, y, z)
                        )
            spacing = ratio * farthest

    return compile_loop(
        rank_points,
        (
            _FLOAT_MATRIX,
            _INDEX_MATRIX,
            _FLOAT_MATRIX,
            types.float64,
            make_output_type(np.intp, 1),
        ),
    )


@cache
def compile_predecessor_search() -> Callable[..., None]:
    """Compile ``find_predecessors``, which searches the tree for consecutive points.

    Row i of ``out`` gets the nearest points with a lower rank than point ``start + i``,
    the nearest first, padded with -1. ``min_ranks`` has each node's lowest rank.
    """

    def find_predecessors(
        points: HostArray,
        nodes: HostArray,
        boxes: HostArray,
        ranks: HostArray,
        min_ranks: HostArray,
        start: int,
        out: HostArray,
    ) -> None:
        last = out.shape[1] - 1
        distances, stack = np.empty(last + 1), np.empty(len(nodes) + 1, np.intp)
        for row in range(len(out)):
            i = start + row
            x, y, z, rank = points[0, i], points[1, i], points[2, i], ranks[i]
            for slot in range(last + 1):
                distances[slot], out[row, slot] = np.inf, -1
            stack[0], size, count = 0, 1, 0
            while size:
                size -= 1
                node = stack[size]
                if (
                    min_ranks[node] >= rank
                    or _compute_box_distance(boxes, node, x, y, z) >= distances[last]
                ):
                    continue
                child = nodes[node, 2]
                if child >= 0:
                    is_first_nearer = _compute_box_distance(
                        boxes, child, x, y, z
                    ) <= _compute_box_distance(boxes, child + 1, x, y, z)
                    stack[size], stack[size + 1] = (
                        child + is_first_nearer,
                        child + 1 - is_first_nearer,
                    )
                    size += 2
                    continue
                for j in range(np.uintp(nodes[node, 0]), np.uintp(nodes[node, 1])):
                    distance = _compute_distance(points, j, x, y, z)
                    if (ranks[j] < rank) & (distance < distances[last]):
                        k, count = np.uintp(count), min(count + 1, last)
                        while k and distances[k - np.uintp(1)] > distance:
                            previous = k - np.uintp(1)
                            distances[k], out[row, k] = (
                                distances[previous],
                                out[row, previous],
                            )
                            k = previous
                        distances[k], out[row, k] = distance, j

    return compile_loop(
        find_predecessors,
        (
            _FLOAT_MATRIX,
            _INDEX_MATRIX,
            _FLOAT_MATRIX,
            _INDEX_VECTOR,
            _INDEX_VECTOR,
            types.intp,
            make_output_type(np.intp),
        ),
    )


@inlined
def _compute_distance(points: HostArray, j: int, x: float, y: float, z: float) -> float:
    u, v, w = points[0, j] - x, points[1, j] - y, points[2, j] - z
    return float(u * u + v * v + w * w)


@inlined
def _compute_box_distance(
    boxes: HostArray, node: int, x: float, y: float, z: float
) -> float:
    u = max(abs(boxes[node, 0] - x) - boxes[node, 3], 0.0)
    v = max(abs(boxes[node, 1] - y) - boxes[node, 4], 0.0)
    w = max(abs(boxes[node, 2] - z) - boxes[node, 5], 0.0)
    return float(u * u + v * v + w * w)

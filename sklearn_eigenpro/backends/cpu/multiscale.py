"""Numba loops that summarize samples, finely near a box and coarsely far from it.

Importing this module imports Numba. A node of the tree is a row of ``nodes``, with its
first child or -1 and its representative sample, and a row of ``boxes``, with its lower
corner, its upper corner and the total precision of its samples.
"""

import heapq
from collections.abc import Callable
from functools import cache

import numpy as np

from ..._arrays import FLOAT64, HostArray
from .jit import compile_loop, inlined, make_input_type, make_output_type

# A node's priority is its size over this power of its distance.
_DISTANCE_EXPONENT = 1.3


@cache
def compile_tree_builder() -> Callable[..., None]:
    """Compile ``build_tree(points, precisions, nodes, boxes)``, for 2n - 1 nodes."""

    def build_tree(
        points: HostArray, precisions: HostArray, nodes: HostArray, boxes: HostArray
    ) -> None:
        n, d = points.shape
        order, centroid = np.arange(n), np.empty(d)
        pending, node_count = [(0, 0, n)], 1
        while pending:
            node, start, stop = pending.pop()
            members, box = order[start:stop], boxes[node]
            _summarize_samples(points, precisions, members, box, centroid)
            nodes[node, 0], nodes[node, 1] = (
                -1,
                _find_closest(points, members, centroid),
            )
            axis = 0
            for j in range(d):
                if box[d + j] - box[j] > box[d + axis] - box[axis]:
                    axis = j
            middle, cut = start, box[axis] / 2 + box[d + axis] / 2
            for i in range(start, stop):
                if points[order[i], axis] <= cut:
                    order[i], order[middle] = order[middle], order[i]
                    middle += 1
            if start < middle < stop:
                nodes[node, 0] = node_count
                pending.append((node_count, start, middle))
                pending.append((node_count + 1, middle, stop))
                node_count += 2

    inputs = make_input_type(FLOAT64, 2), make_input_type(FLOAT64, 1)
    return compile_loop(
        build_tree, (*inputs, make_output_type(np.intp), make_output_type(FLOAT64))
    )


@cache
def compile_node_selection() -> Callable[..., None]:
    """Compile ``select_nodes(nodes, boxes, cells, out)``.

    Each row of ``out`` gets nodes that partition the samples, padded with -1. The node
    that looks largest from the cell is split until the row is full.
    """

    def select_nodes(
        nodes: HostArray, boxes: HostArray, cells: HostArray, out: HostArray
    ) -> None:
        for cell in range(len(cells)):
            heap = [(_compute_key(nodes, boxes, 0, cells[cell]), 0)]
            while len(heap) < out.shape[1] and heap[0][0] < 0:
                child = nodes[heapq.heappop(heap)[1], 0]
                for node in range(child, child + 2):
                    heapq.heappush(
                        heap, (_compute_key(nodes, boxes, node, cells[cell]), node)
                    )
            for i in range(out.shape[1]):
                out[cell, i] = heap[i][1] if i < len(heap) else -1

    matrix = make_input_type(FLOAT64, 2)
    return compile_loop(
        select_nodes,
        (make_input_type(np.intp, 2), matrix, matrix, make_output_type(np.intp)),
    )


@inlined
def _summarize_samples(
    points: HostArray,
    precisions: HostArray,
    members: HostArray,
    box: HostArray,
    centroid: HostArray,
) -> None:
    d, total = len(centroid), 0.0
    for j in range(d):
        box[j], box[d + j], centroid[j] = np.inf, -np.inf, 0
    for i in members:
        total += precisions[i]
        for j in range(d):
            box[j], box[d + j] = (
                min(box[j], points[i, j]),
                max(box[d + j], points[i, j]),
            )
            centroid[j] += precisions[i] * points[i, j]
    box[2 * d] = total
    for j in range(d):
        centroid[j] /= total


@inlined
def _find_closest(points: HostArray, members: HostArray, center: HostArray) -> int:
    closest, min_distance = members[0], np.inf
    for i in members:
        distance = 0.0
        for j in range(len(center)):
            distance += (points[i, j] - center[j]) ** 2
        if distance < min_distance:
            closest, min_distance = i, distance
    return int(closest)


@inlined
def _compute_key(
    nodes: HostArray, boxes: HostArray, node: int, cell: HostArray
) -> float:
    """Return the negated priority, which is 0 for a leaf."""
    d, size, gap = len(cell) // 2, 0.0, 1e-100
    for j in range(d * (nodes[node, 0] >= 0)):
        low, high = boxes[node, j], boxes[node, d + j]
        size += (high - low) ** 2
        gap += max(low - cell[d + j], cell[j] - high, 0.0) ** 2
    return float(-size / gap**_DISTANCE_EXPONENT)

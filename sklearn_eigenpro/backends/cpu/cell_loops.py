"""Numba loops for a tree of regular cells. Importing this module imports Numba."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from ..._arrays import FLOAT64, DType, HostArray
from .jit import compile_loop, inlined, make_input_type, make_output_type, profile

_PAIRS_PER_PRODUCT = 192
_MAX_DEPTH = 3000  # more halvings than float64 can resolve


@cache
def compile_bisection() -> Callable[..., int]:
    """Compile ``bisect_cells(points, order, leaf_size, boxes, cells)``.

    It permutes ``points`` and ``order[0]`` in place, and returns the number of boxes,
    or -1 if the outputs have too few rows. A row of ``boxes`` has the range of its
    points, its first child or -1, its depth and its cell's number of halvings. A row
    of ``cells`` has the center and the radii. Row 0 of each must hold the root.
    """

    def bisect_cells(
        points: HostArray,
        order: HostArray,
        leaf_size: int,
        boxes: HostArray,
        cells: HostArray,
    ) -> int:
        box, count = 0, 1
        while box < count:
            start, stop, cell = boxes[box, 0], boxes[box, 1], cells[box]
            boxes[box, 2] = -1
            while (
                stop - start > leaf_size
                and boxes[box, 2] < 0
                and boxes[box, 4] < _MAX_DEPTH
            ):
                if count + 2 > len(boxes):
                    return -1
                axis = 0
                for other in range(1, 3):
                    axis = other if cell[3 + other] > cell[3 + axis] else axis
                middle, radius = (
                    _partition_points(points, order[0], start, stop, axis, cell[axis]),
                    cell[3 + axis] / 2,
                )
                if middle in (start, stop):  # an empty half is dropped
                    cell[axis] += radius if middle == start else -radius
                    cell[3 + axis], boxes[box, 4] = radius, boxes[box, 4] + 1
                    continue
                boxes[box, 2] = count
                for side in range(2):
                    boxes[count, 0], boxes[count, 1] = (
                        (middle, stop) if side else (start, middle)
                    )
                    boxes[count, 3], boxes[count, 4] = (
                        boxes[box, 3] + 1,
                        boxes[box, 4] + 1,
                    )
                    for i in range(6):
                        cells[count, i] = cell[i]
                    cells[count, axis] += (2 * side - 1) * radius
                    cells[count, 3 + axis] = radius
                    count += 1
            box += 1
        return count

    real, integer = make_output_type(FLOAT64), make_output_type(np.intp)
    return compile_loop(bisect_cells, (real, integer, types.intp, integer, real))


@cache
def compile_translations(source: str, dtype: DType) -> Callable[..., None]:
    """Compile ``add_translations(points, charges, starts, groups, out)``.

    A row of ``starts`` has the offsets of two grids. A row of ``groups`` has a range of
    those rows and the two grid sizes. A group's pairs are translates of each other,
    so they share one kernel matrix, which is applied in both directions by BLAS.
    """
    real_type = dtype.type

    def add_translations(
        points: HostArray,
        charges: HostArray,
        starts: HostArray,
        groups: HostArray,
        out: HostArray,
    ) -> None:
        for group in range(len(groups)):
            first, last = groups[group, 0], groups[group, 1]
            matrix = np.empty((groups[group, 2], groups[group, 3]), real_type)
            sources = np.empty((3, matrix.shape[1]), real_type)
            origin, targets = points[:, starts[first, 0]], points[:, starts[first, 0] :]
            for axis in range(3):
                for j in range(matrix.shape[1]):
                    sources[axis, j] = points[axis, starts[first, 1] + j] - origin[axis]
            for i in range(len(matrix)):
                x, y, z = (
                    real_type(targets[0, i] - origin[0]),
                    real_type(targets[1, i] - origin[1]),
                    real_type(targets[2, i] - origin[2]),
                )
                row = matrix[i]
                for j in range(len(row)):
                    u, v, w = sources[0, j] - x, sources[1, j] - y, sources[2, j] - z
                    row[j] = profile(u * u + v * v + w * w, source)
            step = max(_PAIRS_PER_PRODUCT // len(out), 1)
            for start in range(first, last, step):
                pairs = starts[start : min(start + step, last)]
                _scatter_grids(
                    np.dot(
                        _gather_grids(charges, pairs[:, 0], len(matrix), matrix), matrix
                    ),
                    pairs[:, 1],
                    out,
                )
                _scatter_grids(
                    np.dot(
                        _gather_grids(charges, pairs[:, 1], matrix.shape[1], matrix),
                        matrix.T,
                    ),
                    pairs[:, 0],
                    out,
                )

    real, integer = make_input_type(FLOAT64, 2), make_input_type(np.intp, 2)
    return compile_loop(
        add_translations,
        (real, real, integer, integer, make_output_type(FLOAT64)),
        source,
        dtype.name,
    )


@inlined
def _partition_points(
    points: HostArray, order: HostArray, start: int, stop: int, axis: int, cut: float
) -> int:
    """Move the points below ``cut`` to the front, and return where the others start."""
    middle = start
    for i in range(start, stop):  # without a branch, which could not be predicted
        is_below = points[axis, i] < cut
        order[i], order[middle] = order[middle], order[i]
        for each in range(3):
            points[each, i], points[each, middle] = (
                points[each, middle],
                points[each, i],
            )
        middle += is_below
    return middle


@inlined
def _gather_grids(
    values: HostArray, starts: HostArray, size: int, like: HostArray
) -> HostArray:
    """Return one row for each grid and output."""
    out = np.empty((len(starts) * len(values), size), like.dtype)
    for i in range(len(out)):
        row, grid = out[i], values[i % len(values), starts[i // len(values)] :]
        for j in range(size):
            row[j] = grid[j]
    return out


@inlined
def _scatter_grids(rows: HostArray, starts: HostArray, out: HostArray) -> None:
    for i in range(len(rows)):
        row, grid = rows[i], out[i % len(out), starts[i // len(out)] :]
        for j in range(len(row)):
            grid[j] += row[j]

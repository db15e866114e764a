"""Numba loops of the fast multipole method. Importing this module imports Numba.

Points have shape (3, n_points) and their values (n_outputs, n_points). Box b has two
index ranges: ``ranges[2b]`` holds its points, and ``ranges[2b + 1]`` its far-field
proxy points. The proxies are its Chebyshev nodes, or its points if those are no more
numerous.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from ..._arrays import FLOAT64, DType, HostArray
from .._formula import MAX_CHEBYSHEV_ORDER, MAX_FUSED_OUTPUTS
from .jit import (
    allocate_on_stack,
    compile_loop,
    inlined,
    make_input_type,
    make_output_type,
    profile,
)

# Source points per chunk, and the multiple to which a chunk is padded.
_CHUNK_SIZE, _PADDING_MULTIPLE = 512, 32
_SOURCE_BUFFER_SIZE = (4 + 2 * MAX_FUSED_OUTPUTS) * _CHUNK_SIZE
_BASIS_CHUNK_SIZE = 128
_BASIS_BUFFER_SIZE = (3 * MAX_CHEBYSHEV_ORDER + 2) * _BASIS_CHUNK_SIZE


def _build_chebyshev_tables() -> tuple[HostArray, HostArray]:
    """Return, for each order, the nodes in [-1, 1] and their barycentric weights."""
    nodes, weights = np.zeros((2, MAX_CHEBYSHEV_ORDER + 1, MAX_CHEBYSHEV_ORDER))
    for order in range(1, MAX_CHEBYSHEV_ORDER + 1):
        nodes[order, :order] = x = np.polynomial.chebyshev.chebpts1(order)
        weights[order, :order] = 1 / (x[:, None] - x + np.eye(order)).prod(axis=1)
    return nodes, weights


_NODES, _WEIGHTS = _build_chebyshev_tables()
_FLOAT_MATRIX, _INDEX_MATRIX = make_input_type(FLOAT64, 2), make_input_type(np.intp, 2)


@cache
def compile_interactions(source: str, dtype: DType) -> Callable[..., None]:
    """Compile a loop that adds the source ranges' potentials to their target ranges.

    In float32, coordinates are relative to the first point of the target range. If
    ``symmetric``, the targets are the sources, and each kernel entry is also applied in
    the transposed direction.
    """
    real_type, shift_origin = dtype.type, dtype != FLOAT64

    def add_interactions(
        targets: HostArray,
        target_ranges: HostArray,
        sources: HostArray,
        source_ranges: HostArray,
        charges: HostArray,
        indptr: HostArray,
        indices: HostArray,
        active_ranges: HostArray,
        symmetric: bool,
        out: HostArray,
    ) -> None:
        memory = allocate_on_stack(np.empty(0, real_type), _SOURCE_BUFFER_SIZE)
        # Kernel values, three coordinates, then charges and potentials per output.
        buffer = numba.carray(memory, (_SOURCE_BUFFER_SIZE // _CHUNK_SIZE, _CHUNK_SIZE))
        zeros = np.zeros(3)
        source_indices, n_outputs = np.empty(_CHUNK_SIZE, np.uintp), len(out)
        for target in active_ranges:
            pair, consumed = indptr[target], 0
            origin = targets[:, target_ranges[target, 0]] if shift_origin else zeros
            while pair < indptr[target + 1]:
                width = 0
                while pair < indptr[target + 1] and width < _CHUNK_SIZE:
                    start = source_ranges[indices[pair], 0] + consumed
                    remaining = source_ranges[indices[pair], 1] - start
                    count = min(remaining, _CHUNK_SIZE - width)
                    for j in range(count):
                        source_indices[np.uintp(width + j)] = start + j
                    width, consumed = (
                        width + count,
                        (consumed + count) * (count < remaining),
                    )
                    pair += count == remaining
                padded = _gather_sources(
                    sources, origin, charges, source_indices, width, buffer
                )
                for i in range(target_ranges[target, 0], target_ranges[target, 1]):
                    x = real_type(targets[0, i] - origin[0])
                    y = real_type(targets[1, i] - origin[1])
                    z = real_type(targets[2, i] - origin[2])
                    for j in range(padded):
                        u, v, w = buffer[1, j] - x, buffer[2, j] - y, buffer[3, j] - z
                        buffer[0, j] = profile(u * u + v * v + w * w, source)
                    for c in range(n_outputs):
                        charge = real_type(charges[c, i] if symmetric else 0)
                        out[c, i] += _accumulate_potentials(
                            buffer, 4 + 2 * c, charge, padded
                        )
                for c in range(n_outputs * symmetric):
                    for j in range(width):
                        out[c, source_indices[j]] += buffer[5 + 2 * c, j]

    point_set, index_vector = (
        (_FLOAT_MATRIX, _INDEX_MATRIX),
        make_input_type(np.intp, 1),
    )
    signature = (
        *point_set,
        *point_set,
        _FLOAT_MATRIX,
        *[index_vector] * 3,
        types.boolean,
        make_output_type(FLOAT64),
    )
    return compile_loop(add_interactions, signature, source, dtype.name)


@cache
def compile_grid_nodes() -> Callable[..., None]:
    """Compile a loop that writes each box's Chebyshev nodes from ``grid_starts``."""

    def fill_grid_nodes(
        points: HostArray,
        grid_starts: HostArray,
        centers: HostArray,
        radii: HostArray,
        orders: HostArray,
    ) -> None:
        for box in range(len(grid_starts)):
            position = grid_starts[box]
            for i in range(orders[box, 0]):
                for j in range(orders[box, 1]):
                    for k in range(orders[box, 2]):
                        for axis, index in enumerate((i, j, k)):
                            offset = radii[box, axis] * _NODES[orders[box, axis], index]
                            points[axis, position] = centers[box, axis] + offset
                        position += 1

    index_vector = make_input_type(np.intp, 1)
    return compile_loop(
        fill_grid_nodes,
        (
            make_output_type(FLOAT64),
            index_vector,
            _FLOAT_MATRIX,
            _FLOAT_MATRIX,
            _INDEX_MATRIX,
        ),
    )


@cache
def compile_transfer() -> Callable[..., None]:
    """Compile a loop that interpolates from each box's grid to two child ranges.

    That is the downward pass (L2L and L2P). ``upward`` applies the transpose, which
    accumulates charges on the grid (P2M and M2M).
    """

    def transfer_values(
        points: HostArray,
        values: HostArray,
        grid_starts: HostArray,
        centers: HostArray,
        radii: HostArray,
        orders: HostArray,
        child_ranges: HostArray,
        upward: bool,
    ) -> None:
        # Two scratch rows, then each axis's Lagrange basis at the points.
        buffer = numba.carray(
            allocate_on_stack(values, _BASIS_BUFFER_SIZE),
            (_BASIS_BUFFER_SIZE // _BASIS_CHUNK_SIZE, _BASIS_CHUNK_SIZE),
        )
        for box in range(len(grid_starts)):
            for child in (0, 2):
                for start in range(
                    child_ranges[box, child],
                    child_ranges[box, child + 1],
                    _BASIS_CHUNK_SIZE,
                ):
                    width = min(child_ranges[box, child + 1] - start, _BASIS_CHUNK_SIZE)
                    for axis in range(3):
                        coordinates, center = points[axis, start:], centers[box, axis]
                        for j in range(width):
                            buffer[0, j] = coordinates[j] - center
                        _evaluate_lagrange_basis(
                            buffer, axis, orders[box, axis], radii[box, axis], width
                        )
                    for output in range(len(values)):
                        point_values, grid_values = (
                            values[output, start:],
                            values[output, grid_starts[box] :],
                        )
                        _apply_interpolation(
                            buffer,
                            orders[box],
                            width,
                            point_values,
                            grid_values,
                            upward,
                        )

    boxes = (
        make_input_type(np.intp, 1),
        _FLOAT_MATRIX,
        _FLOAT_MATRIX,
        _INDEX_MATRIX,
        _INDEX_MATRIX,
    )
    return compile_loop(
        transfer_values,
        (_FLOAT_MATRIX, make_output_type(FLOAT64), *boxes, types.boolean),
    )


@inlined
def _evaluate_lagrange_basis(
    buffer: HostArray, axis: int, order: int, radius: float, width: int
) -> None:
    """Evaluate one axis's Lagrange basis at ``buffer[0]``.

    Each polynomial is a prefix product times a suffix product of x - node.
    """
    basis_row, scale = 2 + axis * MAX_CHEBYSHEV_ORDER, 1 / radius if order > 1 else 0.0
    for j in range(width):
        buffer[0, j] *= scale
        buffer[1, j] = buffer[basis_row, j] = 1
    for i in range(1, order):
        node = _NODES[order, i - 1]
        for j in range(width):
            buffer[basis_row + i, j] = buffer[basis_row + i - 1, j] * (
                buffer[0, j] - node
            )
    for i in range(order - 1, -1, -1):
        node, weight = _NODES[order, i], _WEIGHTS[order, i]
        for j in range(width):
            buffer[basis_row + i, j] *= weight * buffer[1, j]
            buffer[1, j] *= buffer[0, j] - node


@inlined
def _apply_interpolation(
    buffer: HostArray,
    orders: HostArray,
    width: int,
    point_values: HostArray,
    grid_values: HostArray,
    upward: bool,
) -> None:
    """Interpolate ``grid_values`` to ``point_values``; transposed if ``upward``."""
    y_basis_row, z_basis_row, node = (
        2 + MAX_CHEBYSHEV_ORDER,
        2 + 2 * MAX_CHEBYSHEV_ORDER,
        0,
    )
    for a in range(2, 2 + orders[0]):
        for b in range(y_basis_row, y_basis_row + orders[1]):
            for j in range(width):
                buffer[0, j] = (
                    buffer[a, j] * buffer[b, j] * point_values[j] if upward else 0.0
                )
            for c in range(z_basis_row, z_basis_row + orders[2]):
                if upward:
                    grid_values[node] += _compute_row_dot(buffer, 0, c, width)
                else:
                    value = grid_values[node]
                    for j in range(width):
                        buffer[0, j] += value * buffer[c, j]
                node += 1
            for j in range(0 if upward else width):
                point_values[j] += buffer[0, j] * buffer[a, j] * buffer[b, j]


@inlined
def _gather_sources(
    points: HostArray,
    origin: HostArray,
    charges: HostArray,
    source_indices: HostArray,
    width: int,
    buffer: HostArray,
) -> int:
    """Load sources into ``buffer``, pad with zero charges, and return the size."""
    padded = (width + _PADDING_MULTIPLE - 1) // _PADDING_MULTIPLE * _PADDING_MULTIPLE
    for j in range(width, padded):
        source_indices[j] = source_indices[0]
    x, y, z = origin[0], origin[1], origin[2]
    for j in range(padded):
        buffer[1, j] = points[0, source_indices[j]] - x
        buffer[2, j] = points[1, source_indices[j]] - y
        buffer[3, j] = points[2, source_indices[j]] - z
    for c in range(len(charges)):
        for j in range(padded):
            buffer[4 + 2 * c, j] = charges[c, source_indices[j]] * (j < width)
            buffer[5 + 2 * c, j] = 0
    return padded


@register_jitable(fastmath=True, forceinline=True)
def _accumulate_potentials(
    buffer: HostArray, charge_row: int, charge: Any, width: int
) -> Any:
    """Return the sources' potential at a target, and add the target's to theirs.

    The sources' charges are in ``buffer[charge_row]``, and their potentials in the next
    row.
    """
    total = buffer.dtype.type(0)
    for j in range(width):
        total += buffer[0, j] * buffer[charge_row, j]
        buffer[charge_row + 1, j] += buffer[0, j] * charge
    return total


@register_jitable(fastmath=True, forceinline=True)
def _compute_row_dot(buffer: HostArray, a: int, b: int, width: int) -> Any:
    total = buffer.dtype.type(0)
    for j in range(width):
        total += buffer[a, j] * buffer[b, j]
    return total

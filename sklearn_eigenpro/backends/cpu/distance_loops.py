"""Numba loops for distance kernels. Importing this module imports Numba.

The inner loops run over a fixed number of lanes in stack memory, with no branch and
no call, so that LLVM can vectorize them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from ..._arrays import DType, HostArray
from .._formula import LANES, MAX_FUSED_OUTPUTS, get_cancellation_threshold
from .jit import (
    allocate_aligned,
    allocate_on_stack,
    compile_loop,
    inlined,
    make_input_type,
    make_output_type,
    prefetch_address,
    profile,
)

_PREFETCH_DISTANCE = 16  # in rows
_FEATURE_UNROLL = 4  # features per pass over the lanes
_PARTIAL_SUM_TERMS = (
    128  # terms per partial sum in working precision; totals are float64
)
_ACCUMULATOR_SIZE = MAX_FUSED_OUTPUTS * LANES


@cache
def compile_direct_tile(source: str, pairing: str, dtype: DType) -> Callable[..., None]:
    """Compile ``fill_tile(X, Z, out)``: out = k(X, Z), by direct differences."""
    squared = pairing == "sqeuclidean"

    def fill_tile(X: HostArray, Z: HostArray, out: HostArray) -> None:
        panel, point = _allocate_workspace(Z)
        values = numba.carray(allocate_on_stack(Z, LANES), LANES)
        for start in range(0, len(Z), LANES):
            width = _pack_panel(panel, Z, start)
            for i in range(len(X)):
                _compute_lane_distances(panel, point, X, i, squared, values)
                row = out[i, start : start + width]
                for lane in range(width):
                    row[lane] = profile(values[lane], source)

    matrix = make_input_type(dtype, 2)
    return compile_loop(
        fill_tile, (matrix, matrix, make_output_type(dtype)), source, pairing
    )


@cache
def compile_fused_product(
    source: str, pairing: str, dtype: DType
) -> Callable[..., None]:
    """Compile ``multiply_fused(X, Z, coef, out)``: out += k(X, Z) @ coef."""
    squared = pairing == "sqeuclidean"

    def multiply_fused(
        X: HostArray, Z: HostArray, coef: HostArray, out: HostArray
    ) -> None:
        panel, point = _allocate_workspace(X)
        values = numba.carray(allocate_on_stack(X, LANES), LANES)
        sums = numba.carray(
            allocate_on_stack(X, _ACCUMULATOR_SIZE), (MAX_FUSED_OUTPUTS, LANES)
        )
        n_outputs = coef.shape[1]
        for start in range(0, len(X), LANES):
            width = _pack_panel(panel, X, start)
            for chunk_start in range(0, len(Z), _PARTIAL_SUM_TERMS):
                for output in range(n_outputs):
                    for lane in range(LANES):
                        sums[output, lane] = 0
                for j in range(
                    chunk_start, min(chunk_start + _PARTIAL_SUM_TERMS, len(Z))
                ):
                    _compute_lane_distances(panel, point, Z, j, squared, values)
                    for lane in range(LANES):
                        values[lane] = profile(values[lane], source)
                    for output in range(n_outputs):
                        weight = coef[j, output]
                        for lane in range(LANES):
                            sums[output, lane] += weight * values[lane]
                for lane in range(width):
                    for output in range(n_outputs):
                        out[start + lane, output] += sums[output, lane]

    matrix = make_input_type(dtype, 2)
    signature = (matrix, matrix, matrix, make_output_type(np.float64))
    return compile_loop(multiply_fused, signature, source, pairing)


@cache
def compile_profile_pass(source: str, dtype: DType) -> Callable[..., None]:
    """Compile ``apply_profile(X, x_norms, Z, z_norms, tile)``.

    It converts the inner products in ``tile`` to kernel values, in place.
    """
    threshold = dtype.type(get_cancellation_threshold(dtype))

    def apply_profile(
        X: HostArray,
        x_norms: HostArray,
        Z: HostArray,
        z_norms: HostArray,
        tile: HostArray,
    ) -> None:
        for i in range(len(X)):
            row, norm = tile[i], x_norms[i]
            cutoff = threshold * norm
            has_cancellation = False
            for j in range(len(Z)):
                distance = norm + z_norms[j] - (row[j] + row[j])
                has_cancellation |= distance <= cutoff
                row[j] = distance
            if has_cancellation:
                for j in range(len(Z)):
                    if row[j] <= cutoff:
                        row[j] = _compute_squared_distance(X, i, Z, j)
            for j in range(len(Z)):
                row[j] = profile(row[j], source)

    points = (make_input_type(dtype, 2), make_input_type(dtype, 1))
    return compile_loop(
        apply_profile, (*points, *points, make_output_type(dtype)), source
    )


@cache
def compile_indexed_row(source: str, dtype: DType) -> Callable[..., None]:
    """Compile ``fill_row(X, Z, indices, out)``: out = k(X[:1], Z[indices])."""

    def fill_row(
        X: HostArray, Z: HostArray, indices: HostArray, out: HostArray
    ) -> None:
        row, stride = out[0], Z.strides[0]
        for j in range(len(indices)):
            # Scattered rows would each wait for main memory.
            ahead = indices[min(j + _PREFETCH_DISTANCE, len(indices) - 1)]
            address = np.intp(Z.ctypes.data) + ahead * stride
            prefetch_address(address)
            prefetch_address(address + stride - 1)
            row[j] = _compute_squared_distance(X, 0, Z, np.uintp(indices[j]))
        for j in range(len(indices)):
            row[j] = profile(row[j], source)

    matrix = make_input_type(dtype, 2)
    return compile_loop(
        fill_row,
        (matrix, matrix, make_input_type(np.intp, 1), make_output_type(dtype)),
        source,
    )


@cache
def compile_row_combination(dtype: DType) -> Callable[..., None]:
    """Compile a loop for ``out += coef.T @ matrix[rows, column_start:]``."""

    def combine_rows(
        matrix: HostArray,
        rows: HostArray,
        column_start: int,
        coef: HostArray,
        out: HostArray,
    ) -> None:
        last, zero = len(rows) - 1, matrix.dtype.type(0)
        for i in range(0, len(rows), 4):  # unrolled to reduce loads of the sums
            i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            a, b = matrix[rows[i], column_start:], matrix[rows[i1], column_start:]
            c, d = matrix[rows[i2], column_start:], matrix[rows[i3], column_start:]
            for output in range(len(out)):
                wa, sums = coef[i, output], out[output]
                wb = coef[i1, output] if i1 > i else zero
                wc = coef[i2, output] if i2 > i1 else zero
                wd = coef[i3, output] if i3 > i2 else zero
                for j in range(len(sums)):
                    sums[j] += wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]

    matrix = make_input_type(dtype, 2)
    indices = make_input_type(np.intp, 1)
    return compile_loop(
        combine_rows, (matrix, indices, types.intp, matrix, make_output_type(dtype))
    )


@cache
def compile_signed_sums(dtype: DType) -> Callable[..., None]:
    """Compile ``fill_signed_sums(weights, X, Zᵀ, out)``; see ``signed_sums``."""

    def fill_signed_sums(
        weights: HostArray, X: HostArray, Z: HostArray, out: HostArray
    ) -> None:
        for i in range(len(X)):
            for feature in range(len(Z)):
                out[i, feature] = _compute_signed_sum(
                    weights[i], X[i, feature], Z[feature]
                )

    matrix = make_input_type(dtype, 2)
    return compile_loop(
        fill_signed_sums, (matrix, matrix, matrix, make_output_type(np.float64))
    )


@register_jitable(fastmath=True)
def _compute_signed_sum(weights: HostArray, x: Any, z_values: HostArray) -> Any:
    total = zero = weights.dtype.type(0)
    for j in range(len(z_values)):
        weight, z = weights[j], z_values[j]
        total += (weight if x > z else zero) - (weight if x < z else zero)
    return total


@inlined
def _allocate_workspace(X: HostArray) -> tuple[HostArray, HostArray]:
    """Allocate a panel of one point per lane, and a single point.

    Both are zero-padded to a multiple of ``_FEATURE_UNROLL`` features.
    """
    padded_features = (
        (X.shape[1] + _FEATURE_UNROLL - 1) // _FEATURE_UNROLL * _FEATURE_UNROLL
    )
    return allocate_aligned(X, padded_features * LANES), np.zeros(
        padded_features, X.dtype
    )


@inlined
def _pack_panel(panel: HostArray, X: HostArray, start: int) -> int:
    """Pack up to ``LANES`` samples from ``start`` by feature; return their count."""
    width = min(LANES, len(X) - start)
    for lane in range(width):
        for feature in range(X.shape[1]):
            panel[feature * LANES + lane] = X[start + lane, feature]
    return width


@inlined
def _compute_lane_distances(
    panel: HostArray,
    point: HostArray,
    X: HostArray,
    row: int,
    squared: bool,
    out: HostArray,
) -> None:
    """Write the distance from ``X[row]`` to the point in each lane."""
    for feature in range(X.shape[1]):
        point[feature] = X[row, feature]
    for lane in range(LANES):
        out[lane] = 0
    for group_start in range(0, len(point), _FEATURE_UNROLL):
        for lane in range(LANES):
            total = out[lane]
            for offset in range(_FEATURE_UNROLL):
                column = np.uintp(group_start + offset)  # unsigned: no wraparound check
                difference = (
                    panel[column * np.uintp(LANES) + np.uintp(lane)] - point[column]
                )
                total += difference * difference if squared else abs(difference)
            out[lane] = total


@register_jitable(fastmath=True)
def _compute_squared_distance(X: HostArray, i: int, Z: HostArray, j: Any) -> Any:
    total = X.dtype.type(0)
    for feature in range(X.shape[1]):
        difference = X[i, feature] - Z[j, feature]
        total += difference * difference
    return total

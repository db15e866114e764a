"""Batched Cholesky factorizations for the Vecchia preconditioner, one per SIMD lane."""

import math
from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from ..._arrays import FLOAT64, HostArray
from .jit import (
    allocate_aligned,
    allocate_on_stack,
    compile_loop,
    inlined,
    make_input_type,
    make_output_type,
    profile,
)

_LANES = 32
_MIN_RELATIVE_PIVOT = 4e-15  # relative to the diagonal entry


@cache
def compile_conditionals(source: str) -> Callable[..., None]:
    """Compile ``compute_conditionals(points, ridge, index_sets, trends, out)``.

    It writes the last row of the inverse Cholesky factor of A on each set. The set's
    kernel gains a quadratic in x·z about its last sample, given by ``trends``. A sample
    that is numerically dependent on the earlier samples of its set gets the
    coefficient 0, as does the padding index -1.
    """

    def compute_conditionals(
        points: HostArray,
        ridge: HostArray,
        index_sets: HostArray,
        trends: HostArray,
        out: HostArray,
    ) -> None:
        set_size = index_sets.shape[1]
        # The diagonal holds the reciprocals of the pivots.
        factor = allocate_aligned(out, _get_offset(set_size, 0))
        # Per sample: three coordinates, the ridge, and 0 for padding or else 1.
        samples = np.zeros((set_size, 5, _LANES))
        sums = numba.carray(allocate_on_stack(out, _LANES), _LANES)
        for start in range(0, len(index_sets), _LANES):
            width = min(len(index_sets) - start, _LANES)
            _gather_samples(points, ridge, index_sets[start : start + width], samples)
            constants, slopes, curvatures = (
                trends[0, start:],
                trends[1, start:],
                trends[2, start:],
            )
            for i in range(set_size):
                for j in range(i + 1):
                    for lane in range(width):
                        squared_distance = product = 0.0
                        for axis in range(3):
                            x, z = samples[i, axis, lane], samples[j, axis, lane]
                            squared_distance += (x - z) * (x - z)
                            product += x * z
                        trend = (
                            constants[lane]
                            + (slopes[lane] + curvatures[lane] * product) * product
                        )
                        sums[lane] = profile(squared_distance, source) + trend
                    if j < i:
                        _eliminate_entry(factor, i, j, sums, width)
                    else:
                        _store_pivot(factor, i, sums, samples, width)
            _invert_last_row(factor, samples[:, 0], width)
            for lane in range(width):
                for i in range(set_size):
                    out[start + lane, i] = samples[i, 0, lane]

    arrays = (
        make_input_type(FLOAT64, 2),
        make_input_type(FLOAT64, 1),
        make_input_type(np.intp, 2),
    )
    return compile_loop(
        compute_conditionals,
        (*arrays, make_input_type(FLOAT64, 2), make_output_type(FLOAT64)),
        source,
    )


@inlined
def _get_offset(i: int, j: int) -> np.uintp:
    """Return the offset of entry (i, j) in a lower triangle packed by rows."""
    return np.uintp((i * (i + 1) // 2 + j) * _LANES)


@inlined
def _gather_samples(
    points: HostArray, ridge: HostArray, index_sets: HostArray, out: HostArray
) -> None:
    """Load one set per lane, with coordinates relative to the set's last sample."""
    for lane in range(len(index_sets)):
        target = index_sets[lane, -1]
        for i in range(len(out)):
            index = index_sets[lane, i] if index_sets[lane, i] >= 0 else target
            for axis in range(3):
                out[i, axis, lane] = points[axis, index] - points[axis, target]
            out[i, 3, lane], out[i, 4, lane] = ridge[index], index_sets[lane, i] >= 0


@inlined
def _eliminate_entry(
    factor: HostArray, i: int, j: int, sums: HostArray, width: int
) -> None:
    """Compute the factor's entry (i, j) from the matrix entries in ``sums``."""
    _subtract_products(sums, factor, _get_offset(i, 0), _get_offset(j, 0), j)
    entry, pivot = _get_offset(i, j), _get_offset(j, j)
    for lane in range(width):
        factor[entry + np.uintp(lane)] = sums[lane] * factor[pivot + np.uintp(lane)]


@inlined
def _store_pivot(
    factor: HostArray, i: int, sums: HostArray, samples: HostArray, width: int
) -> None:
    """Store the reciprocal of pivot i, or 0 for a dependent or padding sample."""
    entry = _get_offset(i, i)
    for lane in range(width):
        factor[entry + np.uintp(lane)] = _MIN_RELATIVE_PIVOT * sums[lane]
    _subtract_products(sums, factor, _get_offset(i, 0), _get_offset(i, 0), i)
    for lane in range(width):
        schur, floor = sums[lane] + samples[i, 3, lane], factor[entry + np.uintp(lane)]
        is_active = samples[i, 4, lane] * ((schur > floor) | (i == len(samples) - 1))
        factor[entry + np.uintp(lane)] = is_active / math.sqrt(max(schur, floor))


@inlined
def _subtract_products(
    sums: HostArray, factor: HostArray, a: np.uintp, b: np.uintp, count: int
) -> None:
    for k in range(count):
        for lane in range(_LANES):
            offset = np.uintp(k * _LANES + lane)
            sums[lane] -= factor[a + offset] * factor[b + offset]


@inlined
def _invert_last_row(factor: HostArray, out: HostArray, width: int) -> None:
    """Write the last row of the factor's inverse to ``out``, by back substitution."""
    for i in range(len(out)):
        for lane in range(width):
            out[i, lane] = i == len(out) - 1
    for i in range(len(out) - 1, -1, -1):
        for lane in range(width):
            out[i, lane] *= factor[_get_offset(i, i) + np.uintp(lane)]
        for j in range(i):
            for lane in range(width):
                out[j, lane] -= (
                    factor[_get_offset(i, j) + np.uintp(lane)] * out[i, lane]
                )

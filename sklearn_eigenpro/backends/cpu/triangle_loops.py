"""Numba loops for products with some rows of a packed strict lower triangle L.

L[i, j] is ``entries[offsets[i] + j]``. A vector has one row per output.
Four rows of L go together, so that each load of a vector serves four products.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from ..._arrays import FLOAT64, DType, HostArray
from .jit import compile_loop, inlined, make_input_type, make_output_type

CHUNK_WIDTH = 1024  # columns whose vectors stay in the cache


@cache
def compile_pull(dtype: DType) -> Callable[..., None]:
    """Compile ``pull_rows(entries, offsets, rows, coef, out)``, which adds L coefᵀ."""

    def pull_rows(
        entries: HostArray,
        offsets: HostArray,
        rows: HostArray,
        coef: HostArray,
        out: HostArray,
    ) -> None:
        padded, last = np.empty((4, CHUNK_WIDTH), entries.dtype), len(rows) - 1
        for start in range(0, rows.max(), CHUNK_WIDTH):
            width = min(CHUNK_WIDTH, coef.shape[1] - start)
            for i in range(0, len(rows), 4):
                if rows[i : i + 4].max() <= start:
                    continue
                a, b, c, d = _read_rows(entries, offsets, rows, i, start, padded)
                for output in range(len(coef)):
                    for k, total in enumerate(
                        _compute_dots(a, b, c, d, coef[output, start:], width)
                    ):
                        out[min(i + k, last), output] += total * (i + k <= last)

    return compile_loop(
        pull_rows,
        (
            *_get_triangle_types(dtype),
            make_input_type(dtype, 2),
            make_output_type(FLOAT64),
        ),
    )


@cache
def compile_push(dtype: DType) -> Callable[..., None]:
    """Compile ``push_rows(entries, offsets, rows, coef, start, out)``.

    It adds coef.T @ L[rows, start:] to ``out``, which has at most a chunk's width. The
    rows of ``coef`` must be padded with zeros to a multiple of 4.
    """

    def push_rows(
        entries: HostArray,
        offsets: HostArray,
        rows: HostArray,
        coef: HostArray,
        start: int,
        out: HostArray,
    ) -> None:
        padded = np.empty((4, CHUNK_WIDTH), entries.dtype)
        for i in range(0, len(rows), 4):
            if rows[i : i + 4].max() <= start:
                continue
            a, b, c, d = _read_rows(entries, offsets, rows, i, start, padded)
            for output in range(len(out)):
                sums, weights = out[output], coef[i:, output]
                wa, wb, wc, wd = weights[0], weights[1], weights[2], weights[3]
                for j in range(len(sums)):
                    sums[j] += wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]

    return compile_loop(
        push_rows,
        (
            *_get_triangle_types(dtype),
            make_input_type(dtype, 2),
            types.intp,
            make_output_type(dtype),
        ),
    )


def _get_triangle_types(dtype: DType) -> tuple[Any, ...]:
    return make_output_type(dtype, 1), *[make_input_type(np.intp, 1)] * 2


@inlined
def _read_rows(
    entries: HostArray,
    offsets: HostArray,
    rows: HostArray,
    first: int,
    start: int,
    padded: HostArray,
) -> tuple[HostArray, ...]:
    last = len(rows) - 1
    return (
        _read_row(entries, offsets, rows[first], start, padded[0]),
        _read_row(entries, offsets, rows[min(first + 1, last)], start, padded[1]),
        _read_row(entries, offsets, rows[min(first + 2, last)], start, padded[2]),
        _read_row(entries, offsets, rows[min(first + 3, last)], start, padded[3]),
    )


@inlined
def _read_row(
    entries: HostArray, offsets: HostArray, row: int, start: int, padded: HostArray
) -> HostArray:
    """Return a chunk of a row, padded with zeros if it reaches the diagonal."""
    values = entries[offsets[row] + min(start, row) :]
    if row >= start + CHUNK_WIDTH:
        return values
    for j in range(CHUNK_WIDTH):
        padded[j] = values[j] if start + j < row else 0
    return padded


@register_jitable(fastmath=True, forceinline=True)
def _compute_dots(
    a: HostArray,
    b: HostArray,
    c: HostArray,
    d: HostArray,
    vector: HostArray,
    width: int,
) -> tuple[Any, ...]:
    sa = sb = sc = sd = vector.dtype.type(0)
    for j in range(width):
        value = vector[j]
        sa, sb = sa + a[j] * value, sb + b[j] * value
        sc, sd = sc + c[j] * value, sd + d[j] * value
    return sa, sb, sc, sd

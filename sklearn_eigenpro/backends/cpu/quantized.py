"""Samples quantized to int16, whose inner products take half the time of float32.

BLAS has no integer GEMM, so this module compiles one. Importing it imports Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from ..._arrays import FLOAT32, FLOAT64, HostArray
from .._formula import Points
from .jit import (
    allocate_aligned,
    allocate_on_stack,
    compile_loop,
    make_input_type,
    make_output_type,
    profile,
)
from .microkernel import BLOCK_ROWS, build_microkernel

_MAX_QUANTIZED_NORM = 46_000  # the inner product of two such vectors fits in int32

# The accumulators of this many columns fill 24 of AVX-512's 32 registers.
_BLOCK_COLUMNS, _REGISTER_LANES = 64, 16
_BLOCK_ENTRIES, _Z_TERM_ENTRIES = BLOCK_ROWS * _BLOCK_COLUMNS, 2 * _BLOCK_COLUMNS


@dataclass(frozen=True)
class QuantizedPoints(Points):
    """Quantized samples: sample i is ``units[i] * coordinates[i]``.

    ``norms`` holds the exact squared norms of the quantized samples, in float64.
    """

    units: HostArray

    @classmethod
    def from_samples(cls, X: HostArray) -> QuantizedPoints:
        """Quantize each sample with the finest scale that cannot overflow."""
        norms = np.sqrt(np.einsum("ij,ij->i", X, X))
        scales = np.maximum(norms / _MAX_QUANTIZED_NORM, abs(X).max(axis=1) / 32_000)
        scales[scales == 0] = 1
        n_features = X.shape[1]
        quantized = np.zeros((len(X), n_features + n_features % 2), np.int16)
        quantized[:, :n_features] = np.rint(X / scales[:, None])
        scales = scales.astype(FLOAT64)
        squared_norms = np.einsum("ij,ij->i", quantized, quantized, dtype=np.int64)
        return cls(quantized, squared_norms * scales**2, scales)

    @property
    def operands(self) -> tuple[HostArray, HostArray, HostArray]:
        """The arguments of the compiled loop, with two features per 32-bit word."""
        return self.coordinates.view(np.int32), self.norms, self.units


@cache
def compile_quantized_tile(source: str) -> Callable[..., None]:
    """Compile ``fill_tile(*X.operands, *Z.operands, out)`` for a Euclidean kernel."""

    def fill_tile(
        X: HostArray,
        x_norms: HostArray,
        x_scales: HostArray,
        Z: HostArray,
        z_norms: HostArray,
        z_scales: HostArray,
        out: HostArray,
    ) -> None:
        panel = allocate_aligned(Z, Z.shape[1] * _BLOCK_COLUMNS)
        sums = numba.carray(
            allocate_on_stack(Z, _BLOCK_ENTRIES), (BLOCK_ROWS, _BLOCK_COLUMNS)
        )
        values = numba.carray(
            allocate_on_stack(out, _BLOCK_ENTRIES), (BLOCK_ROWS, _BLOCK_COLUMNS)
        )
        z_terms = numba.carray(
            allocate_on_stack(z_norms, _Z_TERM_ENTRIES), (2, _BLOCK_COLUMNS)
        )
        for column_start in range(0, len(Z), _BLOCK_COLUMNS):
            width = min(_BLOCK_COLUMNS, len(Z) - column_start)
            for j in range(_BLOCK_COLUMNS):
                column = min(column_start + j, len(Z) - 1)
                z_terms[0, j], z_terms[1, j] = z_norms[column], 2 * z_scales[column]
                for word in range(Z.shape[1]):
                    panel[word * _BLOCK_COLUMNS + j] = Z[column, word]
            for row_start in range(0, len(X), BLOCK_ROWS):
                _multiply_block(X[row_start:], panel, sums)
                for i in range(min(BLOCK_ROWS, len(X) - row_start)):
                    norm, scale = x_norms[row_start + i], x_scales[row_start + i]
                    for j in range(_BLOCK_COLUMNS):
                        distance = (
                            norm + z_terms[0, j] - scale * z_terms[1, j] * sums[i, j]
                        )
                        values[i, j] = profile(np.float32(abs(distance)), source)
                    row = out[row_start + i, column_start:]
                    for j in range(width):
                        row[j] = values[i, j]

    points = (
        make_input_type(np.int32, 2),
        make_input_type(FLOAT64, 1),
        make_input_type(FLOAT64, 1),
    )
    return compile_loop(
        fill_tile, (*points, *points, make_output_type(FLOAT32)), source
    )


def _emit_add_pair_products(builder: Any, total: Any, x: Any, z: Any) -> Any:
    """Emit IR that multiplies int16 lanes and adds adjacent pairs to ``total``.

    LLVM lowers this pattern to one instruction.
    """
    count = 2 * x.type.count
    int16_vector, int32_vector = (
        ir.VectorType(ir.IntType(bits), count) for bits in (16, 32)
    )
    products = builder.mul(
        *(
            builder.sext(builder.bitcast(operand, int16_vector), int32_vector)
            for operand in (x, z)
        )
    )
    even, odd = (
        builder.shuffle_vector(products, products, x.type([*range(parity, count, 2)]))
        for parity in (0, 1)
    )
    return builder.add(total, builder.add(even, odd))


_multiply_block = build_microkernel(
    _emit_add_pair_products, _BLOCK_COLUMNS, _REGISTER_LANES
)

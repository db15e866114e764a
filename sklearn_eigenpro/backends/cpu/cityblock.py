"""L1 kernels for many features. Importing this module imports Numba."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..._arrays import DType, HostArray
from . import processor
from .jit import (
    allocate_aligned,
    allocate_on_stack,
    compile_loop,
    make_input_type,
    make_output_type,
    profile,
)
from .microkernel import BLOCK_ROWS, build_microkernel


def _emit_add_abs_difference(builder: Any, total: Any, x: Any, z: Any) -> Any:
    """Emit LLVM IR for ``total + abs(x - z)``."""
    vector_type = total.type
    name = f"llvm.fabs.v{vector_type.count}{vector_type.element.intrinsic_name}"
    fabs = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector_type, [vector_type]), name
    )
    return builder.fadd(total, builder.call(fabs, [builder.fsub(x, z)]))


# The accumulators fill 24 of AVX-512's 32 registers, or 6 of AVX2's 16.
_BLOCK_ROW_BYTES, _REGISTER_BYTES = (256, 64) if processor.has_avx512() else (32, 32)
_accumulate_float32 = build_microkernel(
    _emit_add_abs_difference, _BLOCK_ROW_BYTES // 4, _REGISTER_BYTES // 4
)
_accumulate_float64 = build_microkernel(
    _emit_add_abs_difference, _BLOCK_ROW_BYTES // 8, _REGISTER_BYTES // 8
)


@cache
def compile_cityblock_tile(source: str, dtype: DType) -> Callable[..., None]:
    """Compile ``fill_tile(X, Z, out)``, which writes the L1 kernel matrix."""
    block_columns, is_float32 = _BLOCK_ROW_BYTES // dtype.itemsize, dtype == np.float32
    block_entries = BLOCK_ROWS * block_columns

    def fill_tile(X: HostArray, Z: HostArray, out: HostArray) -> None:
        panel = allocate_aligned(Z, Z.shape[1] * block_columns)
        sums = numba.carray(
            allocate_on_stack(Z, block_entries), (BLOCK_ROWS, block_columns)
        )
        for column_start in range(0, len(Z), block_columns):
            width = min(block_columns, len(Z) - column_start)
            for j in range(width):
                for feature in range(Z.shape[1]):
                    panel[feature * block_columns + j] = Z[column_start + j, feature]
            for row_start in range(0, len(X), BLOCK_ROWS):
                if is_float32:
                    _accumulate_float32(X[row_start:], panel, sums)
                else:
                    _accumulate_float64(X[row_start:], panel, sums)
                for i in range(min(BLOCK_ROWS, len(X) - row_start)):
                    row = out[row_start + i, column_start:]
                    for j in range(width):
                        row[j] = profile(sums[i, j], source)

    matrix = make_input_type(dtype, 2)
    return compile_loop(
        fill_tile, (matrix, matrix, make_output_type(dtype)), source, str(block_columns)
    )

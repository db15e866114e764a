"""Register-blocked microkernels: sums over features for a block of sample pairs.

Numba's own loops would keep the accumulators in memory, at a third of the speed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK_ROWS = 6


def build_microkernel(
    emit_term: Callable[..., Any], n_columns: int, n_lanes: int
) -> Any:
    """Build ``accumulate_block(X, panel, sums)`` for the first ``BLOCK_ROWS`` of X.

    ``panel`` holds ``n_columns`` other samples, packed by feature. ``emit_term(builder,
    total, x, z)`` emits the IR that adds one feature's term to ``total``, for vectors
    of ``n_lanes`` elements.
    """
    int32, int64, column_starts = (
        ir.IntType(32),
        ir.IntType(64),
        range(0, n_columns, n_lanes),
    )

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_type = ir.VectorType(
            context.get_data_type(signature.args[0].dtype), n_lanes
        )
        X, panel, sums = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, args, strict=True)
        )

        def get_address(address: Any, offset: int) -> Any:
            element = builder.gep(address, [int64(offset)])
            return builder.bitcast(element, vector_type.as_pointer())

        n_samples, n_features = cgutils.unpack_tuple(builder, X.shape)
        row_pointers = []
        for i in map(int64, range(BLOCK_ROWS)):  # out-of-range rows read row 0
            row = builder.select(builder.icmp_signed("<", i, n_samples), i, int64(0))
            row_pointers.append(builder.gep(X.data, [builder.mul(row, n_features)]))
        accumulators = {
            (i, j): cgutils.alloca_once_value(builder, vector_type(None))
            for i in range(BLOCK_ROWS)
            for j in column_starts
        }
        with cgutils.for_range(builder, n_features) as loop:
            panel_row = builder.gep(
                panel.data, [builder.mul(loop.index, int64(n_columns))]
            )
            for (i, j), accumulator in accumulators.items():
                x = builder.load(builder.gep(row_pointers[i], [loop.index]))
                x = builder.insert_element(vector_type(None), x, int32(0))
                x = builder.shuffle_vector(x, x, ir.VectorType(int32, n_lanes)(None))
                z = builder.load(get_address(panel_row, j))
                builder.store(
                    emit_term(builder, builder.load(accumulator), x, z), accumulator
                )
        for (i, j), accumulator in accumulators.items():
            builder.store(
                builder.load(accumulator), get_address(sums.data, i * n_columns + j)
            )

    @intrinsic
    def accumulate_block(_context, X, panel, sums):  # type: ignore[no-untyped-def]
        return types.void(X, panel, sums), codegen

    return accumulate_block

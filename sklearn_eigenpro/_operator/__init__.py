"""The system's matrix as the solvers use it: blocks and products within a budget."""

from .bordered import BorderedOperator
from .budget import Budget, format_bytes
from .context import KernelContext
from .factory import Workload, build_operator, choose_implementation
from .inverted_index import InvertedIndexRows
from .matrix_free import CrossKernel, MatrixFreeOperator
from .precision import (
    DOUBLE,
    FAST_FLOAT32,
    PRECISION_LEVELS,
    QUANTIZED_16,
    SINGLE,
    Precision,
)
from .projected import Projection
from .protocol import DiagonalRegularizer, Operator
from .queries import embed_queries, multiply_cross_kernel
from .rows import InMemoryRows, Rows, get_row_bytes, read_rows, split_into_chunks
from .tiles import TileEvaluator
from .tree import MaximinOrdering

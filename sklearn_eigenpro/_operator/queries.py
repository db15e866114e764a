"""The kernel between a model's samples and queries in any input format."""

import numpy as np
from scipy import sparse

from .._arrays import Array, DType, InputMatrix, get_float_dtype, split_range
from .._external_kernels import PrecomputedKernel
from ..backends import Points, move_to_host
from .context import KernelContext
from .rows import InMemoryRows, Rows, get_row_bytes
from .tiles import TileEvaluator


def embed_queries(X: InputMatrix, context: KernelContext, dtype: DType) -> Points:
    """Embed a small batch of samples, as sparse points if the model's are."""
    if context.points_backend.hardware.on_host:
        X = move_to_host(X)
    if sparse.issparse(X) != context.is_sparse:
        X = (
            sparse.csr_array(X, dtype=get_float_dtype(X))
            if context.is_sparse
            else X.toarray()
        )
    return context.stream_rows(X, dtype).load()


def multiply_cross_kernel(
    tiles: TileEvaluator, X: InputMatrix, model_rows: Rows, coef: Array
) -> Array:
    """Return k(X, model_rows) @ coef for dense, sparse or precomputed X."""
    context = tiles.context
    if context.points_backend.hardware.on_host:
        X = move_to_host(X)
    if isinstance(context.kernel, PrecomputedKernel):
        tiles = TileEvaluator(context.with_kernel(PrecomputedKernel(X)), tiles.dtype)
        X = PrecomputedKernel.to_index_matrix(np.arange(X.shape[0]))

    def multiply_chunk(X_chunk: InputMatrix) -> Array:
        queries = tiles.context.stream_rows(X_chunk, tiles.dtype)
        if isinstance(model_rows, InMemoryRows):
            return tiles.matvec(queries, model_rows, coef)
        # The model is read again for each batch of queries, so batches are large.
        batches = split_range(
            len(queries), context.budget["panel"] // (3 * get_row_bytes(X_chunk))
        )
        return context.backend.xp.concatenate(
            [
                tiles.matvec(queries[batch].to_memory(), model_rows, coef)
                for batch in batches
            ]
        )

    if context.is_sparse and not sparse.issparse(X):
        X = sparse.csr_array(X, dtype=get_float_dtype(X))
    if sparse.issparse(X) == context.is_sparse:
        return multiply_chunk(X)
    chunks = split_range(
        X.shape[0], context.budget["panel"] // get_row_bytes(X[:1].toarray())
    )
    return context.backend.xp.concatenate(
        [multiply_chunk(X[chunk].toarray()) for chunk in chunks]
    )

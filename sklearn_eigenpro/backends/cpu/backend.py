"""``NumpyBackend`` and its Numba-accelerated sessions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
lazy import numba

from ..._arrays import FLOAT32, FLOAT64, Array, HostArray, split_range
from .. import _memory
from .._formula import MAX_FUSED_OUTPUTS, Formula, Points
from .._protocol import Backend, Hardware, TreeLoops
from . import lapack, processor
from .threads import ThreadPool, replace_blas_threads
lazy from . import cell_loops, cityblock, distance_loops, quantized, tree_loops, vecchia

_MIN_THREADED_FLOPS = 10**8
_MIN_SESSION_ENTRIES = 2**20  # smaller predictions start no thread pool
_MIN_COMPILED_ENTRIES = 2**25  # smaller jobs do not amortize loading Numba

_SMALL_TILE_ENTRIES, _LARGE_TILE_ENTRIES = 2**18, 2**20
_MAX_SMALL_TILE_FEATURES = 100  # with more, the matrix product is faster in large tiles

_NUMBA_ADDRESS_SPACE = 6 * 10**8  # bytes to load Numba and compile a loop

_MAX_THIN_COLUMNS, _MIN_BLOCK_ROWS = 16, 16
_MAX_UNPACKED_PRODUCT = 10**6  # multiplications that OpenBLAS does without packing

# With fewer features, the inner product does not dominate the cost of an entry.
_MIN_QUANTIZED_FEATURES = 96


class NumpyBackend(Backend):
    """NumPy and SciPy, on as many threads as BLAS has, with Numba for large jobs."""

    name = "numpy"
    _threads = ThreadPool()  # serial outside a session

    def __repr__(self) -> str:
        return "NumpyBackend()"

    @contextmanager
    def session(self, entries: int, features: int) -> Iterator[Backend]:
        parallel = entries * (2 * features + 200) >= _MIN_THREADED_FLOPS
        with replace_blas_threads(parallel) as threads:
            use_numba = entries >= _MIN_COMPILED_ENTRIES and _can_compile()
            session_backend = _NumbaBackend() if use_numba else NumpyBackend()
            session_backend._threads = threads
            use_small_tiles = not use_numba and features <= _MAX_SMALL_TILE_FEATURES
            session_backend.hardware = Hardware(
                tile_entries=(
                    _SMALL_TILE_ENTRIES if use_small_tiles else _LARGE_TILE_ENTRIES
                ),
                fused_row_bytes=processor.get_max_direct_bytes() if use_numba else 0,
                factors_in_place=True,
                workers=threads.count,
                has_tree_loops=use_numba,
            )
            yield session_backend

    def prediction_session(
        self, entries: int, features: int
    ) -> AbstractContextManager[Backend]:
        if entries >= _MIN_SESSION_ENTRIES:
            return self.session(entries, features)
        # BLAS's threads are already running, and a pool would not amortize its start.
        session_backend = NumpyBackend()
        # Large temporaries cause page faults, which only many features amortize.
        use_large_tiles = (
            entries > _SMALL_TILE_ENTRIES and features > _MAX_SMALL_TILE_FEATURES
        )
        session_backend.hardware = Hardware(
            tile_entries=_LARGE_TILE_ENTRIES if use_large_tiles else _SMALL_TILE_ENTRIES
        )
        return nullcontext(session_backend)

    def to_device(self, array: Array) -> Array:
        return self.to_host(array)

    def to_host(self, array: Array) -> HostArray:
        return np.asarray(move_to_host(array))

    def cholesky(self, matrix: Array, downdate: Array | None = None) -> Array:
        lapack.cholesky(matrix, downdate, self._threads)
        return matrix

    def solve_triangular(
        self, factor: Array, rhs: Array, transpose: bool = False
    ) -> Array:
        return lapack.solve_triangular(factor, rhs, transpose, self._threads)

    def inverse(self, factor: Array) -> Array:
        return lapack.invert_from_cholesky(factor)

    def invert_triangular(self, factor: Array) -> Array:
        return lapack.invert_triangular(factor)

    def thin_product(self, matrix: Array, coef: Array) -> Array:
        block_rows = _MAX_UNPACKED_PRODUCT // max(coef.size, 1)
        is_thin = coef.size and 1 < coef.shape[1] <= _MAX_THIN_COLUMNS
        if not (is_thin and _MIN_BLOCK_ROWS <= block_rows < len(matrix)):
            return matrix @ coef
        # BLAS packs a large operand first, which costs more than a thin product.
        stop, coef = len(matrix) - len(matrix) % block_rows, np.asfortranarray(coef)
        stacked = matrix[:stop].reshape(-1, block_rows, matrix.shape[1]) @ coef
        return np.concatenate([stacked.reshape(stop, -1), matrix[stop:] @ coef])

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], ahead: int = 0
    ) -> Iterator[Result]:
        return self._threads.map(task, items, ahead)


class _NumbaBackend(NumpyBackend):
    """The backend of a session that evaluates distance kernels in Numba loops."""

    def evaluate(self, formula: Formula, X: Points, Z: Points, out: Array) -> None:
        if formula.pairing in ("dot", "relative"):
            formula.evaluate(X, Z, out)
            return
        source = formula.source(out.dtype)
        if isinstance(X, quantized.QuantizedPoints):
            assert isinstance(Z, quantized.QuantizedPoints)
            quantized.compile_quantized_tile(source)(*X.operands, *Z.operands, out)
        elif (
            X.coordinates.shape[1] * out.dtype.itemsize
            <= processor.get_max_direct_bytes()
        ):
            fill_tile = distance_loops.compile_direct_tile(
                source, formula.pairing, out.dtype
            )
            fill_tile(X.coordinates, Z.coordinates, out)
        elif formula.pairing == "cityblock":
            cityblock.compile_cityblock_tile(source, out.dtype)(
                X.coordinates, Z.coordinates, out
            )
        else:
            np.matmul(X.coordinates, Z.coordinates.T, out=out)
            apply_profile = distance_loops.compile_profile_pass(source, out.dtype)
            apply_profile(X.coordinates, X.norms, Z.coordinates, Z.norms, out)

    def round_points(self, formula: Formula, points: Points) -> Points | None:
        X = points.coordinates
        if (
            formula.pairing != "sqeuclidean"
            or X.dtype != FLOAT32
            or X.shape[1] < _MIN_QUANTIZED_FEATURES
            or not processor.has_avx512_vnni()
        ):
            return None
        chunks = [X[chunk] for chunk in split_range(len(X), 2**17 // X.shape[1])]
        return quantized.QuantizedPoints.join(
            self.map(quantized.QuantizedPoints.from_samples, chunks)
        )

    def combine_rows(
        self, matrix: Array, rows: Array, columns: slice, coef: Array
    ) -> Array:
        if coef.shape[1] > MAX_FUSED_OUTPUTS:
            return super().combine_rows(matrix, rows, columns, coef)
        out = np.zeros((coef.shape[1], columns.stop - columns.start), matrix.dtype)
        combine = distance_loops.compile_row_combination(matrix.dtype)
        combine(matrix, rows, columns.start, np.ascontiguousarray(coef), out)
        return out.T

    def signed_sums(self, weights: Array, X: Array, Z: Array) -> Array:
        out = np.empty(X.shape)
        distance_loops.compile_signed_sums(X.dtype)(
            weights, X, np.ascontiguousarray(Z.T), out
        )
        return out

    def fused_product(
        self, formula: Formula, X: Points, Z: Points, coef: Array
    ) -> Array:
        source = formula.source(coef.dtype)
        multiply = distance_loops.compile_fused_product(
            source, formula.pairing, coef.dtype
        )
        out = np.zeros((len(X), coef.shape[1]))
        multiply(X.coordinates, Z.coordinates, np.ascontiguousarray(coef), out)
        return out

    def tree_loops(self) -> TreeLoops:
        return TreeLoops(
            tree_loops.compile_grid_nodes(),
            tree_loops.compile_transfer(),
            lambda formula, dtype: tree_loops.compile_interactions(
                formula.source(dtype), dtype
            ),
            lambda formula: vecchia.compile_conditionals(formula.source(FLOAT64)),
            lambda formula, dtype: cell_loops.compile_translations(
                formula.source(dtype), dtype
            ),
        )


def is_device_array(array: object) -> bool:
    """Return whether ``array`` is a CuPy array, without importing CuPy."""
    return hasattr(array, "__cuda_array_interface__") and hasattr(array, "get")


def move_to_host(array: Any) -> Any:
    """Copy a CuPy array to a NumPy array; return any other object unchanged."""
    return array.get() if is_device_array(array) else array


def _can_compile() -> bool:
    if (
        "numba" not in sys.modules
        and _memory.get_available_address_space() < _NUMBA_ADDRESS_SPACE
    ):
        return False
    return not numba.config.DISABLE_JIT

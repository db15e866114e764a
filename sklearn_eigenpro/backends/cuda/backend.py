"""``CupyBackend``. CuPy is imported on first use."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from typing import Any, cast

import numpy as np

from ..._arrays import FLOAT32, Array, DType, HostArray
from .._formula import Formula, Points, get_cancellation_threshold
from .._protocol import Backend, Hardware
from .batched_cholesky import compute_inverse_factors
from .reduced_precision import (
    MAX_COORDINATE,
    FastMathPoints,
    Float16Points,
    SplitFloat16Points,
    multiply_on_tensor_cores,
)
from .self_test import passes_self_test, run_self_test

# The launch geometry that kernels.cu assumes.
_THREADS_PER_BLOCK = 256
_FILL_BLOCK_SIZE = 64
_FUSED_ROWS = 2 * _THREADS_PER_BLOCK
_FUSED_CHUNK_SIZE = 64

_SATURATING_BLOCK_COUNT = 2048
_MAX_DIRECT_FEATURES = 32  # with more, distances use a matrix product


class CupyBackend(Backend):
    """CuPy, on the current CUDA device."""

    name = "cupy"
    hardware = Hardware(
        tile_entries=2**28,
        smallest_block=1024,
        largest_block=4096,
        direct_rows=8192,
        fused_row_bytes=256,  # two such samples fit in a thread's registers
        default_memory=None,
        on_host=False,
        stacked_blocks=1024,
        row_copies=4,
        eigh_matrices=7.2,  # including 4 for cuSOLVER's workspace
    )

    def __repr__(self) -> str:
        return "CupyBackend()"

    @property
    def xp(self) -> Any:
        return importlib.import_module("cupy")

    def device(self, number: int) -> Any:
        """Return a context that selects GPU ``number``, modulo the device count."""
        return self.xp.cuda.Device(number % self.xp.cuda.runtime.getDeviceCount())

    @property
    def place(self) -> str:
        return f"{self.name}:{self.xp.cuda.runtime.getDevice()}"

    def get_unavailable_reason(self) -> str | None:
        """Return why this backend cannot run on this machine, or None if it can."""
        try:
            return _run_self_test_once(self.xp, os.getpid())
        except Exception as error:  # CuPy raises several unrelated types here
            return f"{type(error).__name__}: {error}"

    @contextmanager
    def session(self, entries: int, features: int) -> Iterator[Backend]:
        try:
            yield self
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"The GPU ran out of memory ({error}). Set max_memory below the free "
                "device memory, so that tiles are smaller and the data is streamed."
            ) from None

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()
        # Uploads are staged in pinned host buffers, which CuPy also caches.
        self.xp.get_default_pinned_memory_pool().free_all_blocks()

    def free_memory(self) -> int:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        if pool.get_limit():
            free = min(free, pool.get_limit() - pool.used_bytes())
        return int(0.8 * free)

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> HostArray:
        host: HostArray = self.xp.asnumpy(array)
        return host

    def cholesky(self, matrix: Array, downdate: Array | None = None) -> Array:
        _subtract_gram(matrix, downdate)
        with _raise_linalg_errors():
            factor = self.xp.linalg.cholesky(matrix)
        # cuSOLVER can report success on a matrix that contains NaN.
        if not np.isfinite(float(factor.diagonal().sum())):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        return factor

    def factor_stack(
        self, matrices: Iterable[Array], downdates: Sequence[Array]
    ) -> list[Callable[[Array], Array] | None]:
        size = len(downdates[0])
        stack = self.xp.empty((len(downdates), size, size), downdates[0].dtype)
        for i, matrix in enumerate(matrices):
            _subtract_gram(matrix, downdates[i])
            stack[i] = matrix
        succeeded = self.to_host(compute_inverse_factors(stack, self.xp))
        return [
            partial(_solve_with_inverse_factor, stack[i]) if ok else None
            for i, ok in enumerate(succeeded)
        ]

    def solve_triangular(
        self, factor: Array, rhs: Array, transpose: bool = False
    ) -> Array:
        linalg = importlib.import_module("cupyx.scipy.linalg")
        rhs = rhs.astype(factor.dtype, order="F")
        if not rhs.size:
            return rhs
        # CuPy would copy a C-ordered factor; its transpose is already in F order.
        return linalg.solve_triangular(
            factor.T, rhs, trans="N" if transpose else "T", overwrite_b=True
        )

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        try:
            with _raise_linalg_errors():
                return super().eigh(matrix)
        except RuntimeError as error:  # CUSOLVERError, from about 25,000 rows
            raise np.linalg.LinAlgError(
                f"cuSOLVER failed to decompose a matrix of {len(matrix):,} rows "
                f'({error}). Increase alpha, or use backend="numpy".'
            ) from error

    def round_points(self, formula: Formula, points: Points) -> Points | None:
        if not self._can_use_tensor_cores(formula, points):
            return None
        return self._convert_if_accurate(Float16Points, points)

    def quick_points(self, formula: Formula, points: Points) -> Points | None:
        split = None
        if self._can_use_tensor_cores(formula, points):
            split = self._convert_if_accurate(SplitFloat16Points, points)
        return split or self._convert_if_accurate(FastMathPoints, points)

    def evaluate(self, formula: Formula, X: Points, Z: Points, out: Array) -> None:
        module, n_parts = (
            self._get_module(formula, X, out.dtype),
            getattr(X, "n_parts", 0),
        )
        height, width = out.shape
        n_features = X.coordinates.shape[1] // (n_parts or 1)
        if n_parts:
            multiply_on_tensor_cores(
                X.coordinates, Z.coordinates, n_parts, out, self.xp
            )
        elif formula.pairing == "cityblock" or (
            formula.pairing == "sqeuclidean" and n_features <= _MAX_DIRECT_FEATURES
        ):
            n_blocks = -(-height // _FILL_BLOCK_SIZE) * -(-width // _FILL_BLOCK_SIZE)
            arguments = (X.coordinates, Z.coordinates, out, height, width, n_features)
            _launch_kernel(module, "fill_by_differences", (n_blocks,), *arguments)
            return
        else:
            self.xp.matmul(X.coordinates, Z.coordinates.T, out=out)
        if formula.pairing == "dot":
            _launch_kernel(module, "finish_products", (height,), out, width)
            return
        if formula.pairing == "relative":
            _launch_kernel(
                module, "finish_relative", (height,), X.norms, Z.norms, out, width
            )
            return
        threshold = out.dtype.type(get_cancellation_threshold(out.dtype))
        points = (X.coordinates, X.norms, Z.coordinates, Z.norms)
        sizes = (width, n_features)
        _launch_kernel(
            module, "finish_distances", (height,), *points, out, *sizes, threshold
        )

    def fused_product(
        self, formula: Formula, X: Points, Z: Points, coef: Array
    ) -> Array:
        shape = (X.coordinates.shape[1], coef.shape[1])
        module = self._get_module(formula, X, coef.dtype, shape)
        n_row_blocks = -(-len(X) // _FUSED_ROWS)
        n_splits = max(
            1,
            min(
                _SATURATING_BLOCK_COUNT // n_row_blocks,
                len(Z) // (4 * _FUSED_CHUNK_SIZE),
            ),
        )
        partial_sums = self.xp.empty((n_splits, len(X), coef.shape[1]))
        operands = (X.coordinates, Z.coordinates, self.xp.ascontiguousarray(coef))
        _launch_kernel(
            module,
            "fused_product",
            (n_row_blocks, n_splits),
            *operands,
            partial_sums,
            len(X),
            len(Z),
        )
        return partial_sums.sum(axis=0)

    def _can_use_tensor_cores(self, formula: Formula, points: Points) -> bool:
        """Return whether the samples fit in float16 and are too wide to fuse."""
        X = points.coordinates
        return (
            formula.pairing == "sqeuclidean"
            and not self.can_fuse(formula, FLOAT32, X.shape[1], outputs=1)
            and max(float(X.max()), -float(X.min())) <= MAX_COORDINATE
        )

    def _convert_if_accurate(
        self, points_type: type[FastMathPoints], points: Points
    ) -> Points | None:
        """Convert ``points`` to ``points_type``; return None if its self-test fails."""
        is_accurate = _passes_self_test_once(
            self.xp, os.getpid(), cast(Any, points_type)
        )
        return points_type.from_points(points, self.xp) if is_accurate else None

    def _get_module(
        self,
        formula: Formula,
        X: Points,
        dtype: DType,
        fused_shape: tuple[int, int] | None = None,
    ) -> Any:
        source = build_cuda_source(
            formula, dtype, fused_shape, getattr(X, "n_parts", 0)
        )
        return _compile_module(self.xp, source, isinstance(X, FastMathPoints))


def build_cuda_source(
    formula: Formula,
    dtype: DType,
    fused_shape: tuple[int, int] | None = None,
    n_parts: int = 0,
) -> str:
    """Return the CUDA source for ``formula``.

    ``fused_shape`` is (n_features, n_outputs) of a fused product, and ``n_parts`` the
    number of float16 values per coordinate.
    """
    definitions: dict[str, object] = {
        "T": "float" if dtype == FLOAT32 else "double",
        "PROFILE": formula.source(dtype),
        "SQUARED": int(formula.pairing != "cityblock"),
        "PARTS": n_parts,
    }
    if fused_shape:
        definitions["FEATURES"], definitions["OUTPUTS"] = fused_shape
    header = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
    return header + _read_kernel_source()


@cache
def _run_self_test_once(cupy: Any, pid: int) -> str | None:
    """Run the self-test once per process. CuPy imports even without a driver."""
    return run_self_test(CupyBackend())


@cache
def _passes_self_test_once(cupy: Any, pid: int, points_type: Any) -> bool:
    try:
        return passes_self_test(CupyBackend(), points_type)
    except Exception:  # cuBLAS and the compiler raise unrelated types
        return False


@cache
def _read_kernel_source() -> str:
    return files(__package__).joinpath("kernels.cu").read_text()


@cache
def _compile_module(cupy: Any, source: str, fast_math: bool) -> Any:
    return cupy.RawModule(
        code=source, options=("--use_fast_math",) if fast_math else ()
    )


def _subtract_gram(matrix: Array, rows: Array | None) -> None:
    if rows is not None and rows.size:
        importlib.import_module("cupy.cublas").syrk(
            "N", rows, out=matrix, alpha=-1.0, beta=1.0, lower=True
        )


def _solve_with_inverse_factor(inverse_factor: Array, rhs: Array) -> Array:
    return inverse_factor.T @ (inverse_factor @ rhs.astype(inverse_factor.dtype))


def _launch_kernel(
    module: Any, name: str, grid: tuple[int, ...], *arguments: Any
) -> None:
    typed_arguments = tuple(np.int64(a) if isinstance(a, int) else a for a in arguments)
    module.get_function(name)(grid, (_THREADS_PER_BLOCK,), typed_arguments)


def _raise_linalg_errors() -> Any:
    """Return a context in which CuPy's factorizations raise on failure."""
    return importlib.import_module("cupyx").errstate(linalg="raise")

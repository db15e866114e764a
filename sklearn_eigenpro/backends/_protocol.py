"""The interface between the solvers and the hardware."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from .._arrays import Array, DType, HostArray, add_to_diagonal, dot_rows
from . import _memory
from ._formula import MAX_FUSED_OUTPUTS, Formula, Points


@dataclass(frozen=True)
class Hardware:
    """A backend's tuning parameters and capabilities. The defaults are for a CPU.

    Attributes
    ----------
    tile_entries : int
        Kernel entries per call of ``evaluate``.
    smallest_block, largest_block : int
        The range of efficient block sizes for a Cholesky factorization.
    direct_rows : int
        The sample count up to which a direct solve is faster than an iterative one.
    workers : int
        The number of tasks that ``map`` runs concurrently.
    default_memory : int or None
        The initial budget of ``max_memory="auto"`` in bytes; None for all free memory.
    on_host : bool
        Whether the backend's arrays are NumPy arrays.
    fused_row_bytes : int
        The bytes per sample up to which ``fused_product`` is faster than tiles.
    factors_in_place : bool
        Whether ``cholesky`` overwrites its input instead of allocating a result.
    stacked_blocks : int
        The maximum number of matrices per call of ``factor_stack``.
    row_copies : int
        The memory of a fit's copies of ``X``, in multiples of its size in float64.
    has_tree_loops : bool
        Whether the backend supports tree summation. Only the CPU with Numba does.
    eigh_matrices : float
        The peak memory of an eigendecomposition, in multiples of the input's size.
    """

    tile_entries: int = 2**20
    smallest_block: int = 256
    largest_block: int = 4096
    direct_rows: int = 3000
    workers: int = 1
    default_memory: int | None = 2**31
    on_host: bool = True
    fused_row_bytes: int = 0
    factors_in_place: bool = False
    stacked_blocks: int = 1
    row_copies: int = 3
    has_tree_loops: bool = False
    eigh_matrices: float = 5.2


class TreeLoops(NamedTuple):
    """The compiled loops of ``tree_loops``, ``vecchia`` and ``cell_loops``."""

    fill_grid_nodes: Callable[..., None]
    transfer_values: Callable[..., None]
    compile_interactions: Callable[[Formula, DType], Callable[..., None]]
    compile_conditionals: Callable[[Formula], Callable[..., None]]
    compile_translations: Callable[[Formula, DType], Callable[..., None]]


class Cluster(Protocol):
    """Worker processes, each of which holds one object and executes its methods."""

    size: int

    def place(self, factory: Callable[..., Any], *arguments: Any) -> None:
        """Replace each worker's object by ``factory(backend, rank, *arguments)``."""

    def broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call ``method`` on all workers concurrently; return results by rank."""

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Like :meth:`broadcast`, with one tuple of ``arguments`` per worker."""


@runtime_checkable
class Backend(Protocol):
    """An array library and the hardware-dependent operations on its arrays.

    A subclass implements the four abstract methods; the others have defaults. An
    instance holds only settings, so that it can be cloned and pickled. Threads and
    handles belong to the object that :meth:`session` yields.

    Attributes
    ----------
    name : str
        The value of a fitted estimator's ``backend_``.
    xp : module
        The array library, with NumPy's API.
    hardware : Hardware
        The tuning parameters and capabilities.
    cluster : Cluster or None
        Worker processes over which the kernel matrix is sharded. Requires NumPy
        arrays in the calling process.
    """

    name: str = "custom"
    hardware: Hardware = Hardware()
    cluster: Cluster | None = None

    @property
    def xp(self) -> Any:
        """The array library, with NumPy's API."""
        return np

    @property
    def place(self) -> str:
        """The identifier of the current device, on which cached arrays must reside."""
        return self.name

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return a host or device array as an ``xp`` array, copying only if needed."""

    @abstractmethod
    def to_host(self, array: Array) -> HostArray:
        """Return a host or device array as a NumPy array, copying only if needed."""

    @abstractmethod
    def cholesky(self, matrix: Array, downdate: Array | None = None) -> Array:
        """Return the lower factor of ``matrix - downdate @ downdate.T``.

        Only the lower triangles of ``matrix`` and of the result are defined, and
        ``matrix`` may be overwritten. Raises :class:`numpy.linalg.LinAlgError` if
        the difference is not positive definite.
        """

    @abstractmethod
    def solve_triangular(
        self, factor: Array, rhs: Array, transpose: bool = False
    ) -> Array:
        """Solve with the lower triangle of ``factor``, or with its transpose."""

    def factor_stack(
        self, matrices: Iterable[Array], downdates: Sequence[Array]
    ) -> list[Callable[[Array], Array] | None]:
        """Factor matrices of equal size, each as :meth:`cholesky` would.

        Returns, for each matrix, a function that solves a linear system with it, or
        None if it is not positive definite.
        """

        def solve(factor: Array, rhs: Array) -> Array:
            forward_solution = self.solve_triangular(factor, rhs)
            return self.solve_triangular(factor, forward_solution, transpose=True)

        def try_factor(
            matrix: Array, downdate: Array
        ) -> Callable[[Array], Array] | None:
            try:
                return partial(solve, self.cholesky(matrix, downdate))
            except np.linalg.LinAlgError:
                return None

        return list(map(try_factor, matrices, downdates, strict=True))

    def inverse(self, factor: Array) -> Array:
        """Return (LLᵀ)⁻¹ from the lower ``factor`` L, which may be overwritten."""
        inverse_factor = self.invert_triangular(factor)
        return inverse_factor.T @ inverse_factor

    def invert_triangular(self, factor: Array) -> Array:
        """Return the inverse of the lower triangle of ``factor``, as a new array."""
        identity = self.xp.zeros(factor.shape, factor.dtype)
        add_to_diagonal(identity, 1)
        return self.solve_triangular(factor, identity)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return a symmetric matrix's ascending eigenvalues and its eigenvectors."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return values, vectors

    def session(self, entries: int, features: int) -> AbstractContextManager[Backend]:
        """Acquire resources for about ``entries`` kernel entries.

        ``features`` is the number of features per sample. The context manager yields
        the backend to compute with.
        """
        return nullcontext(self)

    def prediction_session(
        self, entries: int, features: int
    ) -> AbstractContextManager[Backend]:
        """Like :meth:`session`, for a single kernel-matrix product."""
        return self.session(entries, features)

    def release(self) -> None:
        """Free cached memory. Called after a fit has deleted its arrays."""
        return

    def free_memory(self) -> int:
        """Return the bytes that can safely be allocated, which cap every budget."""
        return _memory.get_available_memory()

    def evaluate(self, formula: Formula, X: Points, Z: Points, out: Array) -> None:
        """Write the kernel matrix ``k(X, Z)`` to the contiguous tile ``out``.

        The default implementation requires NumPy arrays.
        """
        formula.evaluate(X, Z, out)

    def round_points(self, formula: Formula, points: Points) -> Points | None:
        """Return quantized points for a faster :meth:`evaluate`, or None.

        Solvers measure the quantization error, and use these points only while it is
        within their error tolerance.
        """
        return None

    def quick_points(self, formula: Formula, points: Points) -> Points | None:
        """Like :meth:`round_points`, but with nearly full float32 precision."""
        return None

    def thin_product(self, matrix: Array, coef: Array) -> Array:
        """Return ``matrix @ coef`` for a contiguous matrix that exceeds the cache."""
        return matrix @ coef

    def combine_rows(
        self, matrix: Array, rows: Array, columns: slice, coef: Array
    ) -> Array:
        """Return ``matrix[rows, columns].T @ coef``. An override can avoid the copy."""
        return (coef.T @ matrix[rows, columns]).T

    def signed_sums(self, weights: Array, X: Array, Z: Array) -> Array:
        """Return Σⱼ weights[i, j] sign(X[i] - Z[j]), for gradients of L1 kernels."""
        out = self.xp.empty(X.shape)
        columns = self.xp.ascontiguousarray(Z.T)
        for feature in range(X.shape[1]):
            signs = np.sign(X[:, feature, None] - columns[feature])
            out[:, feature] = dot_rows(weights, signs)
        return out

    def can_fuse(
        self, formula: Formula, dtype: DType, features: int, outputs: int
    ) -> bool:
        """Return whether :meth:`fused_product` is faster than a product by tiles."""
        return (
            formula.pairing in ("sqeuclidean", "cityblock")
            and features * dtype.itemsize <= self.hardware.fused_row_bytes
            and outputs <= MAX_FUSED_OUTPUTS
        )

    def fused_product(
        self, formula: Formula, X: Points, Z: Points, coef: Array
    ) -> Array:
        """Return ``k(X, Z) @ coef``. An override need not store the kernel."""
        tile = self.xp.empty((len(X), len(Z)), coef.dtype)
        self.evaluate(formula, X, Z, tile)
        return tile @ coef

    def tree_loops(self) -> TreeLoops:
        """Return the tree summation loops. Requires ``hardware.has_tree_loops``."""
        raise TypeError(
            f"backend={self.name!r} has no tree summation loops. "
            'Use backend="numpy" or solver="auto".'
        )

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], ahead: int = 0
    ) -> Iterator[Result]:
        """Yield ``task(item)`` in order, possibly computed in parallel.

        A positive ``ahead`` bounds the number of results that are computed in advance.
        """
        return map(task, items)

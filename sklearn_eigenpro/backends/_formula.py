"""The inputs of a kernel evaluation: a formula and two sets of points."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import manhattan_distances
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from .._arrays import Array, DType, HostArray, InputMatrix, split_range
from ._trace import Trace, get_zero_offset, is_positive

type Pairing = Literal["sqeuclidean", "cityblock", "dot", "relative"]

# Up to this many features, cancellation is frequent and direct differences are as fast
# as a matrix product.
_MAX_DIRECT_FEATURES = 4
_MAX_DIRECT_DIFFERENCES = 2**15  # in a tile that is too small to amortize the expansion

# A fused product keeps one accumulator per output in registers or L1 cache.
MAX_FUSED_OUTPUTS = 16

MAX_CHEBYSHEV_ORDER = 32  # Chebyshev nodes per axis of a box

LANES = 256  # samples per block of the CPU's fused product


@dataclass(frozen=True)
class Points:
    """Samples in a kernel's coordinate system and working precision.

    Attributes
    ----------
    coordinates : array of shape (n_samples, n_features)
        C-contiguous, or a CSR matrix on the host.
    norms : array of shape (n_samples,)
        The squared Euclidean norm of each sample.
    """

    coordinates: Array
    norms: Array

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, rows: slice | Array) -> Self:
        if (
            isinstance(rows, np.ndarray)
            and rows.dtype.kind == "i"
            and isinstance(self.coordinates, np.ndarray)
        ):
            # For short rows, take is several times as fast as indexing.
            return type(self)(
                *[array.take(rows, axis=0) for array in vars(self).values()]
            )
        return type(self)(*[array[rows] for array in vars(self).values()])

    def compute_inner_products(self, left: InputMatrix, out: HostArray) -> None:
        """Write ``left @ coordinates.T`` to ``out``. Requires host arrays."""
        if sparse.issparse(left):
            out[...] = safe_sparse_dot(left, self.coordinates.T, dense_output=True)
        else:
            np.matmul(left, self.coordinates.T, out=out)

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """Concatenate host points along the sample axis."""
        coordinates, *other_fields = zip(
            *(vars(part).values() for part in parts), strict=True
        )
        stack = sparse.vstack if sparse.issparse(coordinates[0]) else np.vstack
        return cls(stack(coordinates), *map(np.concatenate, other_fields))


@dataclass(frozen=True)
class Formula:
    """A kernel as ``profile(pairing(x, z))``.

    Attributes
    ----------
    pairing : {"sqeuclidean", "cityblock", "dot", "relative"}
        The scalar function of two points. "relative" is ‖x - z‖² / (‖x‖² + ‖z‖²),
        and 0 if both norms are 0.
    profile : callable
        Maps an array of pairing values to kernel values, using only arithmetic,
        ``np.exp``, ``np.log``, ``np.sqrt``, ``np.tanh`` and ``np.minimum``.
    """

    pairing: Pairing
    profile: Callable[[Array], Array]
    _traces: dict[DType, Trace] = field(default_factory=dict, init=False, repr=False)

    def evaluate(self, X: Points, Z: Points, out: Array) -> None:
        """Write the kernel matrix of host points to ``out``, using NumPy."""
        left, right = X.coordinates, Z.coordinates
        if self.pairing == "dot":
            Z.compute_inner_products(left, out)
        elif self.pairing == "relative":
            Z.compute_inner_products(left, out)
            out *= -2
            out += (norm_sums := X.norms[:, None] + Z.norms)
            norm_sums += get_zero_offset(out.dtype)
            out /= norm_sums
        elif self.pairing == "cityblock":
            out[...] = manhattan_distances(left, right)
        elif (
            left.shape[1] <= _MAX_DIRECT_FEATURES
            or left.size * len(Z) <= _MAX_DIRECT_DIFFERENCES
        ) and not sparse.issparse(left):
            out[...] = cdist(left, right, "sqeuclidean")
        else:
            _compute_squared_distances(X, Z, out)
        self._get_trace(out.dtype).evaluate_in_place(out)

    def source(self, dtype: DType) -> str:
        """Return the profile as an expression in ``t`` that is valid C and Python.

        Constants are wrapped as ``T(...)``, so that they do not promote float32.
        """
        return self._get_trace(dtype).source

    @cached_property
    def slope(self) -> Formula:
        """The profile's derivative, defined as 0 at distance 0, a possible cusp."""

        def evaluate_derivative(t: Array) -> Array:
            if not isinstance(t, Trace):
                evaluate_derivative(Trace(t.dtype)).evaluate_in_place(t := t.copy())
            elif self.pairing == "dot":
                t = 0 * t + self.profile(t).derivative
            else:
                t = (
                    is_positive(t)
                    * self.profile(t + get_zero_offset(t.dtype)).derivative
                )
            return t

        return Formula(self.pairing, evaluate_derivative)

    @cached_property
    def is_smooth(self) -> bool:
        """Whether the profile is smooth at all positive distances.

        A compactly supported profile is not. The test is the decay of Chebyshev
        coefficients.
        """
        chebyshev = np.polynomial.chebyshev
        nodes = chebyshev.chebpts1(64)
        with np.errstate(all="ignore"):  # on overlapping octaves of the distance
            values = self.profile(np.outer(2.0 ** np.arange(-40, 40), (nodes + 3) ** 2))
            coefficients = abs(values @ chebyshev.chebvander(nodes, 63))
        scale = np.maximum(coefficients[:, 0], coefficients[36, 0])
        return bool((coefficients[:, -8:].max(axis=1) <= 1e-11 * scale).all())

    def _get_trace(self, dtype: DType) -> Trace:
        """Return the profile's expression graph, which is cached per dtype."""
        if dtype not in self._traces:
            self._traces[dtype] = self.profile(Trace(dtype))
        return self._traces[dtype]


def get_cancellation_threshold(dtype: DType) -> float:
    """Return the fraction of ‖x‖² below which ‖x‖² - 2x·z + ‖z‖² is inaccurate."""
    return 2 * float(np.finfo(dtype).eps) ** 0.4


def _compute_squared_distances(X: Points, Z: Points, out: HostArray) -> None:
    """Write ‖x - z‖² to ``out``, by direct differences where the expansion cancels."""
    left, right = X.coordinates, Z.coordinates
    if not sparse.issparse(left) and 2 * left.shape[1] < min(out.shape):
        # Folding the norms into the product saves three passes over the tile.
        left = np.column_stack([-2 * left, X.norms, np.ones_like(X.norms)])
        right = np.column_stack([right, np.ones_like(Z.norms), Z.norms])
        np.matmul(left, right.T, out=out)
    else:
        Z.compute_inner_products(left, out)
        out *= -2
        out += X.norms[:, None]
        out += Z.norms

    thresholds = get_cancellation_threshold(out.dtype) * X.norms
    if X is Z:
        np.fill_diagonal(out, np.inf)
    rows = np.flatnonzero(out.min(axis=1) <= thresholds)
    i, j = np.nonzero(out[rows] <= thresholds[rows, None])
    entries_per_sample = X.coordinates.size // len(X) + 1
    for chunk in split_range(len(i), out.size // (2 * entries_per_sample)):
        close_pairs = rows[i[chunk]], j[chunk]
        differences = X.coordinates[close_pairs[0]] - Z.coordinates[close_pairs[1]]
        out[close_pairs] = row_norms(differences, squared=True)
    if X is Z:
        np.fill_diagonal(out, 0)

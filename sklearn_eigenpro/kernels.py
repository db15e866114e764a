"""Kernels: what each name means, as an object that can be called on two arrays.

A kernel is a pairing of two samples (a distance or an inner product) and a profile, a
function of that one number. The profile is written once, in NumPy terms; the
backends translate it for Numba and CUDA.

>>> from sklearn_eigenpro.kernels import Laplace
>>> Laplace(bandwidth=5.0)([[0, 0]], [[3, 4]]).round(4)
array([[0.3679]])
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.extmath import row_norms

from ._arrays import FLOAT32, FLOAT64, Array, DType, HostArray, InputMatrix, dot_rows
from ._transforms import PiecewiseLinearTransform, ScaleTransform, Transform
from .backends import Formula, Pairing, Points
from .backends._trace import get_zero_offset

__all__ = [
    "Cauchy",
    "Cosine",
    "Cubic",
    "DistanceKernel",
    "FormulaKernel",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "Laplace",
    "Laplacian",
    "Linear",
    "LinearSpline",
    "Matern32",
    "Matern52",
    "Multiquadric",
    "Polynomial",
    "Quintic",
    "Sigmoid",
    "Tanimoto",
    "ThinPlateSpline",
]


class Kernel(ABC):
    """What the solvers need of a kernel. Calling one gives its float64 matrix."""

    positive_definite: ClassVar[bool] = False
    """Whether that is known. Otherwise the iterative solvers check it."""
    min_degree: ClassVar[int] = -1
    """The degree of the polynomial trend without which it is not positive definite."""
    has_cusp: Any = False
    """Whether it is rough at distance 0, as the Laplace kernel and the splines are."""

    def __call__(self, X: ArrayLike, Z: ArrayLike | None = None) -> HostArray:
        """Return the kernel between each sample of ``X`` and each of ``Z``."""
        left = check_array(X, accept_sparse="csr")
        right = left if Z is None else check_array(Z, accept_sparse="csr")
        if left.shape[1] != right.shape[1]:
            raise ValueError(
                f"X has {left.shape[1]} features and Z has {right.shape[1]}. Pass "
                "arrays with the same number of columns."
            )
        if sparse.issparse(left) or sparse.issparse(right):
            left, right = sparse.csr_array(left), sparse.csr_array(right)
        origin = None if sparse.issparse(right) else right[0].astype(FLOAT64)
        out = np.empty((left.shape[0], right.shape[0]))
        first, second = (
            self.embed(rows, origin, FLOAT64, np) for rows in (left, right)
        )
        self.evaluate(first, second, out)
        return out

    def embed(
        self, rows: InputMatrix, origin: Array | None, dtype: DType, xp: Any
    ) -> Points:
        """Prepare samples for evaluation. ``origin`` is a central point of the data."""
        return _build_points(self.transform(rows, origin, xp), dtype, xp)

    def transform(
        self, rows: InputMatrix, origin: Array | None, xp: Any
    ) -> InputMatrix:
        """Map samples to the coordinates in which they are paired."""
        return rows

    @abstractmethod
    def evaluate(self, X: Points, Z: Points, out: HostArray) -> None:
        """Fill ``out`` with the kernel of embedded points, on the host."""

    @abstractmethod
    def diagonal(self, X: Points) -> Array:
        """Return k(x, x) for each embedded point."""


class FormulaKernel(Kernel):
    """A kernel ``profile(pairing(x, z))``, which every backend runs natively."""

    pairing: ClassVar[Pairing] = "dot"
    positive_definite = True

    @abstractmethod
    def profile(self, t: Array) -> Array:
        """Map the pairing to the kernel's value."""

    @property
    def formula(self) -> Formula:
        """The pairing and the profile, as backends take them."""
        return Formula(self.pairing, self.profile)

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        """Convert gradients in the transformed coordinates to those in the features."""
        classes = type(self).__mro__
        owner = next(
            each for each in classes if {"transform", "pull_back"} & vars(each).keys()
        )
        if "pull_back" not in vars(owner):
            raise ValueError(
                f"{owner.__name__} has a transform of its own, so gradients need a "
                "pull_back(rows, gradient, xp) that applies the chain rule through it."
            )
        return gradient

    def evaluate(self, X: Points, Z: Points, out: HostArray) -> None:
        self.formula.evaluate(X, Z, out)

    def diagonal(self, X: Points) -> Array:
        return self.profile(X.norms if self.pairing == "dot" else 0 * X.norms)


@dataclass(frozen=True, eq=False)
class DistanceKernel(FormulaKernel):
    """A function of the distance r between samples, in units of the bandwidth s.

    The profile takes t = r²/s², or t = r/s where the pairing is ``"cityblock"``.

    Parameters
    ----------
    bandwidth : float or array of shape (n_features,), default=1.0
        The length scale s. Infinity drops a feature.
    """

    bandwidth: float | HostArray = 1.0
    _learned_transform: ClassVar[PiecewiseLinearTransform | None] = None
    pairing: ClassVar[Pairing] = "sqeuclidean"

    @property
    def formula(self) -> Formula:
        """The pairing and the profile, as backends take them."""
        is_built_in = type(self).__module__ == __name__
        return _get_shared_formula(type(self)) if is_built_in else super().formula

    @property
    def metric(self) -> Transform:
        """The transform that is applied before distances are taken."""
        return self._learned_transform or ScaleTransform(self.bandwidth)

    @property
    def has_cusp(self) -> bool:
        t = np.array([0, 1e-4 if self.pairing == "cityblock" else 1e-8])
        top, near = self.profile(t)
        return bool(top - near > 1e-6 * top)

    def transform(
        self, rows: InputMatrix, origin: Array | None, xp: Any
    ) -> InputMatrix:
        return self.metric(rows, origin, xp)

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        return self.metric.pull_back(rows, super().pull_back(rows, gradient, xp), xp)

    def embed(
        self, rows: InputMatrix, origin: Array | None, dtype: DType, xp: Any
    ) -> Points:
        with np.errstate(over="ignore"):
            coordinates = self.transform(rows, origin, xp)
        # Squares must stay finite. At such distances every kernel is 0.
        limit = 1e15 if dtype == FLOAT32 else 1e150
        if sparse.issparse(coordinates):
            parts = (
                coordinates.data.clip(-limit, limit),
                coordinates.indices,
                coordinates.indptr,
            )
            bounded = type(coordinates)(parts, coordinates.shape)
        else:
            bounded = xp.empty(coordinates.shape, dtype)
            xp.clip(coordinates, -limit, limit, out=bounded)
        return _build_points(bounded, dtype, xp)


def get_known_transform(kernel: Any) -> Transform | None:
    """Return a distance kernel's transform, unless a subclass may replace it."""
    is_known = all(
        getattr(type(kernel), name, None) is getattr(DistanceKernel, name)
        for name in ("metric", "transform", "embed")
    )
    return kernel.metric if is_known else None


def build_kernel_with_transform(
    family: type[DistanceKernel], transform: Transform, factor: float = 1
) -> DistanceKernel:
    """Return a kernel that holds ``transform``, with length scales times ``factor``."""
    if isinstance(transform, ScaleTransform):
        return family(transform.bandwidth * factor)
    kernel = family()
    # It is not a field, since that would change the fields of users' subclasses.
    object.__setattr__(
        kernel,
        "_learned_transform",
        transform._replace(values=transform.values / factor),
    )
    return kernel


@cache
def _get_shared_formula(family: type[DistanceKernel]) -> Formula:
    """Trace a profile once for all bandwidths: it is a tenth of a tiny fit."""
    return Formula(family.pairing, family().profile)


def _build_points(coordinates: InputMatrix, dtype: DType, xp: Any) -> Points:
    if sparse.issparse(coordinates):
        coordinates = coordinates.astype(dtype, copy=False)
        return Points(coordinates, row_norms(coordinates, squared=True))
    coordinates = xp.ascontiguousarray(coordinates, dtype=dtype)
    return Points(coordinates, dot_rows(coordinates, coordinates))


def _clip_exponent(exponent: Array, factor: float = 1) -> Array:
    """Keep exp(-exponent) squared a normal number: denormals are very slow."""
    return np.minimum(exponent, factor * (40 if exponent.dtype == FLOAT32 else 340))


class Laplace(DistanceKernel):
    """exp(-r/s), with r the Euclidean distance. ``kernel="laplace"``."""

    def profile(self, t: Array) -> Array:
        return np.exp(-_clip_exponent(np.sqrt(t)))


class Laplacian(DistanceKernel):
    """exp(-r/s), with r the L1 distance, as in scikit-learn. ``"laplacian"``."""

    pairing = "cityblock"

    def profile(self, t: Array) -> Array:
        return np.exp(-_clip_exponent(t))


class Gaussian(DistanceKernel):
    """exp(-r²/2s²). ``kernel="gaussian"`` or ``"rbf"``."""

    def profile(self, t: Array) -> Array:
        return np.exp(-0.5 * _clip_exponent(t, factor=2))


class Cauchy(DistanceKernel):
    """1 / (1 + r²/s²). ``kernel="cauchy"``."""

    def profile(self, t: Array) -> Array:
        return 1 / (1 + t)


class InverseMultiquadric(DistanceKernel):
    """1 / sqrt(1 + r²/s²). ``kernel="inverse_multiquadric"``."""

    def profile(self, t: Array) -> Array:
        return 1 / np.sqrt(1 + t)


class Matern32(DistanceKernel):
    """(1 + u) exp(-u), with u = sqrt(3) r/s. ``kernel="matern32"``."""

    def profile(self, t: Array) -> Array:
        u = _clip_exponent(np.sqrt(3 * t))
        return (1 + u) * np.exp(-u)


class Matern52(DistanceKernel):
    """(1 + u + u²/3) exp(-u), with u = sqrt(5) r/s. ``kernel="matern52"``."""

    def profile(self, t: Array) -> Array:
        u = _clip_exponent(np.sqrt(5 * t))
        return (1 + u + u * u * (1 / 3)) * np.exp(-u)


class LinearSpline(DistanceKernel):
    """-r/s, which SciPy calls ``"linear"``. ``kernel="linear_spline"``."""

    min_degree, has_cusp = 0, True

    def profile(self, t: Array) -> Array:
        return -np.sqrt(t)


class ThinPlateSpline(DistanceKernel):
    """(r/s)² log(r/s). ``kernel="thin_plate_spline"``."""

    min_degree, has_cusp = 1, True

    def profile(self, t: Array) -> Array:
        return 0.5 * t * np.log(t + get_zero_offset(t.dtype))


class Cubic(DistanceKernel):
    """(r/s)³. ``kernel="cubic"``."""

    min_degree, has_cusp = 1, True

    def profile(self, t: Array) -> Array:
        return t * np.sqrt(t)


class Quintic(DistanceKernel):
    """-(r/s)⁵. ``kernel="quintic"``."""

    min_degree, has_cusp = 2, True

    def profile(self, t: Array) -> Array:
        return -t * t * np.sqrt(t)


class Multiquadric(DistanceKernel):
    """-sqrt(1 + r²/s²). ``kernel="multiquadric"``."""

    min_degree, has_cusp = 0, False

    def profile(self, t: Array) -> Array:
        return -np.sqrt(1 + t)


class Linear(FormulaKernel):
    """x·z. ``kernel="linear"``."""

    def profile(self, t: Array) -> Array:
        return t


class Cosine(Linear):
    """x·z / (‖x‖ ‖z‖), and 0 for a zero vector. ``kernel="cosine"``."""

    def transform(
        self, rows: InputMatrix, origin: Array | None, xp: Any
    ) -> InputMatrix:
        rows = rows.astype(FLOAT64)
        if sparse.issparse(rows):
            lengths = row_norms(rows)
            rows.data /= np.repeat(lengths + (lengths == 0), np.diff(rows.indptr))
            return rows
        lengths = xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
        return rows / (lengths + (lengths == 0))

    def pull_back(self, rows: Array, gradient: Array, xp: Any) -> Array:
        unit = self.transform(rows, None, xp)
        lengths = (unit * rows).sum(axis=1, keepdims=True)
        tangent = gradient - unit * (unit * gradient).sum(axis=1, keepdims=True)
        return tangent * (lengths > 0) / (lengths + (lengths == 0))


class Tanimoto(FormulaKernel):
    """x·z / (‖x‖² + ‖z‖² - x·z), and 1 for two zero vectors. ``kernel="tanimoto"``.

    For binary features, such as molecular fingerprints, it is the Jaccard index.
    """

    pairing = "relative"

    def profile(self, t: Array) -> Array:
        return (1 - t) / (1 + t)


@dataclass(frozen=True)
class Polynomial(FormulaKernel):
    """(gamma x·z + coef0) ** degree. ``kernel="polynomial"`` or ``"poly"``."""

    gamma: float = 1.0
    degree: float = 3
    coef0: float = 1.0
    positive_definite = False  # not with a negative coef0 or a fractional degree

    def profile(self, t: Array) -> Array:
        base = self.gamma * t + self.coef0
        if self.degree not in range(1, 6):
            return base**self.degree
        power = base
        for _ in range(int(self.degree) - 1):  # many times faster than pow
            power = power * base
        return power


@dataclass(frozen=True)
class Sigmoid(FormulaKernel):
    """tanh(gamma x·z + coef0), seldom positive definite. ``kernel="sigmoid"``."""

    gamma: float = 1.0
    coef0: float = 1.0
    positive_definite = False

    def profile(self, t: Array) -> Array:
        return np.tanh(self.gamma * t + self.coef0)

"""For binary features, the L1 distance is the squared Euclidean one.

That turns an L1 kernel's work into matrix products.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ._arrays import Array, InputMatrix, split_range
from ._transforms import ScaleTransform
from .kernels import DistanceKernel, Kernel, get_known_transform

_MIN_FEATURE_COUNT = 32  # with fewer, differences are as fast


@dataclass(frozen=True, eq=False)
class _BinaryKernel(DistanceKernel):
    original: DistanceKernel = None  # type: ignore[assignment]

    def profile(self, t: Array) -> Array:
        return self.original.profile(t)


def specialize_for_binary(kernel: Kernel, *inputs: InputMatrix) -> Kernel:
    """Return a faster kernel that is the same on these inputs, or the one given."""
    if (
        isinstance(kernel, DistanceKernel)
        and kernel.pairing == "cityblock"
        and isinstance(get_known_transform(kernel), ScaleTransform)
        and all(map(has_binary_features, inputs))
    ):
        return _BinaryKernel(np.sqrt(np.asarray(kernel.bandwidth)), kernel)
    return kernel


def has_binary_features(X: InputMatrix) -> bool:
    """Return whether X has many features, and only the values 0 and 1."""
    if X.shape[1] < _MIN_FEATURE_COUNT:
        return False
    values = X.data[:, None] if sparse.issparse(X) else X
    parts = (
        values[rows] for rows in split_range(len(values), 2**18 // values.shape[1])
    )
    return not any(bool(((part != 0) * (part != 1)).any()) for part in parts)

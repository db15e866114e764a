"""Converts [latitude, longitude] to points on the unit sphere, which has no seam."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .._arrays import FLOAT64, HostArray, InputMatrix

_ROUNDING_ERROR = 1e-6  # of an angle in float32


def check_angle_names(names: Sequence[str]) -> None:
    """Reject swapped columns, which their values alone may not reveal."""
    if len(names) == 2 and "lat" in names[1].lower() and "lat" not in names[0].lower():
        raise ValueError(
            f'metric="haversine" takes the latitude first, but X has the columns '
            f"{list(names)}. Swap them."
        )


def convert_to_unit_vectors(X: InputMatrix) -> HostArray:
    """Return an array of shape (n_samples, 3), after validating the angles."""
    if X.shape[1] != 2:
        raise ValueError(
            'metric="haversine" requires the two features [latitude, longitude], but X '
            f"has {X.shape[1]}. Pass only those columns."
        )
    angles = (X.toarray() if sparse.issparse(X) else X).astype(FLOAT64)
    largest = abs(angles).max(axis=0)
    if (largest > np.array([np.pi / 2, 2 * np.pi]) + _ROUNDING_ERROR).any():
        raise ValueError(
            'metric="haversine" takes [latitude, longitude] in radians, up to ±π/2 and '
            f"±2π, but X reaches {largest[0]:.4g} and {largest[1]:.4g}. If these are "
            "degrees, pass np.radians(X). Otherwise check the order of the columns."
        )
    if X.dtype == np.float32:  # so that points at a pole or the date line coincide
        right_angles = np.rint(angles / (np.pi / 2)) * (np.pi / 2)
        angles = np.where(right_angles.astype(X.dtype) == angles, right_angles, angles)
    latitude, longitude = angles.T
    radius = np.cos(latitude)
    return np.column_stack(
        [radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)]
    )


def pull_back_to_angles(vectors: HostArray, gradients: HostArray) -> HostArray:
    """Convert gradients of shape (n_samples, n_outputs, 3) to those in the angles."""
    x, y, z = vectors.T
    radius = np.hypot(x, y)  # positive at a pole too, since cos(π/2) rounds to 6e-17
    north, east = [-z * x / radius, -z * y / radius, radius], [-y, x, 0 * x]
    return np.asarray(np.einsum("iok,jki->ioj", gradients, [north, east]))

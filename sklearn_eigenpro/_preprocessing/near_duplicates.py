"""Finds samples that differ only by rounding, so that they are left out together.

Unlike duplicates they are not merged, so the model stays exact.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .._arrays import FLOAT64, HostArray, Index, InputMatrix, split_range
from .dataset import Task
from .splits import EQUAL_TARGET_TOLERANCE, label_leave_out_units

_PROJECTION_COUNT = 3
_CHUNK_ENTRIES = 2**16

# In standard deviations. Between these it is a small part of the spacing on a line.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-7, 1e-4
_SPACING_FRACTION = 0.05

_NEGLIGIBLE_FRACTION = 0.03  # of the samples, whose leak does not show in a coverage


def infer_groups(
    X: InputMatrix, rows: Index, positions: Index, targets: HostArray, task: Task
) -> Index | None:
    """Return a label per sample, if many copies of samples have not been merged.

    ``X[rows]`` holds the features, and ``positions`` labels the merged samples.
    """
    values = np.sort(targets[:, 0])
    gaps = values[1:] - values[:-1]
    tolerance = EQUAL_TARGET_TOLERANCE * (values[-1] - values[0])
    negligible_count = _NEGLIGIBLE_FRACTION * len(rows)
    if np.count_nonzero(gaps <= tolerance) <= negligible_count:
        return None
    max_unit_count = positions.max() + 1 - negligible_count
    projections = _project_rows(X, rows)
    if len(rows) - len(_find_close_pairs(projections, 0)[0]) >= max_unit_count:
        return None
    units = label_leave_out_units(_label_components(projections), targets, task)
    merged_units = label_leave_out_units(positions, targets, task)
    return units if 0 < units.max() < merged_units.max() - negligible_count else None


def label_near_duplicates(X: InputMatrix, rows: Index) -> Index:
    """Label each row of ``X[rows]``, equally where they differ at most by rounding."""
    return _label_components(_project_rows(X, rows))


def _project_rows(X: InputMatrix, rows: Index) -> HostArray:
    """Return fixed projections of the standardized rows, in units of the tolerance."""
    feature_count, subsample = X.shape[1], X[rows[:: len(rows) // 64 + 1]]
    phases = np.arange(1.0, feature_count * _PROJECTION_COUNT + 1) ** 2
    directions = np.sin(phases).reshape(feature_count, -1)
    with np.errstate(all="ignore"):  # X may not have been checked for overflow yet
        if sparse.issparse(X):
            projections = (X @ directions)[rows]
        else:
            origin = subsample[0].astype(FLOAT64)
            spreads = abs(subsample - origin).mean(axis=0)
            directions /= np.where(spreads > 0, spreads, spreads.max() or 1)[:, None]
            chunks = split_range(len(rows), _CHUNK_ENTRIES // feature_count)
            projections = np.concatenate(
                [(X[rows[chunk]] - origin) @ directions for chunk in chunks]
            )
        sizes = np.sort(abs(projections - projections[0]).sum(axis=1))
        spread = sizes[len(sizes) // 2] / _PROJECTION_COUNT or sizes[-1] or 1
        tolerance = min(
            max(_SPACING_FRACTION / len(rows), _MIN_TOLERANCE), _MAX_TOLERANCE
        )
        return np.nan_to_num(projections / (tolerance * spread), posinf=0, neginf=0)


def _find_close_pairs(projections: HostArray, axis: int) -> tuple[Index, Index]:
    """Return the pairs that are adjacent along one axis and close along all."""
    order = np.argsort(projections[:, axis])
    ordered = projections[order]
    is_close = (abs(ordered[1:] - ordered[:-1]) <= 1).all(axis=1)
    return order[:-1][is_close], order[1:][is_close]


def _label_components(projections: HostArray) -> Index:
    pairs = np.hstack(
        [_find_close_pairs(projections, axis) for axis in range(_PROJECTION_COUNT)]
    )
    graph = sparse.coo_array((np.ones(pairs.shape[1]), pairs), (len(projections),) * 2)
    return connected_components(graph, directed=False)[1].astype(np.intp)

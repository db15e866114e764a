"""Partitions of the samples into batches. Each batch's indices are sorted."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Index, dot_rows, split_range
from .._operator import Operator
from ..backends import Backend

type ProjectionFunction = Callable[[Array, Index, Index], Array]
"""Maps (sample indices, the bounds of their parts, the positions of two anchor samples
in each part) to a score per sample that increases toward its first anchor."""

_ALIGNMENT = 16  # of the block size, for SIMD units and tensor cores


class Partition(NamedTuple):
    """Sample indices, and the slice of them that forms each batch."""

    order: Array
    slices: list[slice]

    @property
    def batches(self) -> list[Array]:
        return [self.order[batch_slice] for batch_slice in self.slices]


def draw_random_batches(
    sample_count: int, max_size: int, rng: np.random.Generator
) -> Partition:
    """Partition the samples at random into batches of about equal size."""
    order, slices = rng.permutation(sample_count), split_range(sample_count, max_size)
    for batch_slice in slices:
        order[batch_slice].sort()
    return Partition(order, slices)


def partition_by_random_projection(
    indices: Index,
    max_size: int,
    project: ProjectionFunction,
    backend: Backend,
    rng: np.random.Generator,
) -> Partition:
    """Partition samples with a random projection tree, built one level at a time.

    Each part is split along the line through two of its samples. All blocks but the
    last have the same size. It varies between calls, since samples on opposite sides
    of a fixed boundary would never be solved together.
    """
    if len(indices) <= max_size:
        return Partition(
            backend.to_device(indices), split_range(len(indices), max_size)
        )
    block_size = int(rng.integers(2 * max_size // 3, max_size)) + 1
    block_size -= block_size % _ALIGNMENT if block_size > 8 * _ALIGNMENT else 0
    xp, block_count = backend.xp, -(-len(indices) // block_size)
    order = backend.to_device(rng.permutation(indices))  # breaks ties at random
    first_blocks = np.array([0, block_count])  # each part's first block
    while len(first_blocks) <= block_count:
        bounds, block_counts = (
            np.minimum(first_blocks * block_size, len(indices)),
            np.diff(first_blocks),
        )
        first = rng.integers(part_sizes := np.diff(bounds))
        second = (first + rng.integers(1, np.maximum(part_sizes, 2))) % part_sizes
        anchors = bounds[:-1] + np.stack([first, second])
        ranking = xp.argsort(project(order, bounds, anchors))
        labels = _compute_part_labels(bounds, backend)[ranking]
        order = order[ranking[xp.argsort(labels, kind="stable")]]
        min_left_count = (block_counts + 2) // 3
        max_left_count = np.maximum(2 * block_counts // 3, min_left_count)
        first_blocks = np.union1d(
            first_blocks,
            first_blocks[:-1] + rng.integers(min_left_count, max_left_count + 1),
        )

    full_length = (block_count - 1) * block_size
    blocks = xp.sort(order[:full_length].reshape(-1, block_size), axis=1)
    blocks = blocks[backend.to_device(rng.permutation(block_count - 1))].reshape(-1)
    slices = [
        slice(i, min(i + block_size, len(indices)))
        for i in range(0, len(indices), block_size)
    ]
    return Partition(xp.concatenate([blocks, xp.sort(order[full_length:])]), slices)


def make_projection_function(
    operator: Operator, rng: np.random.Generator
) -> ProjectionFunction:
    """Project in the operator's sketch, or in feature space if it has no sketch."""
    if (sketch := operator.compute_sketch(rng)) is None:
        return partial(_project_in_feature_space, operator)
    return partial(project_on_anchor_axes, sketch, operator.backend)


def project_on_anchor_axes(
    sketch: Array, backend: Backend, order: Array, bounds: Index, anchors: Index
) -> Array:
    """Project each sample's sketch on the line through its part's two anchors."""
    xp, endpoints = backend.xp, sketch[order[backend.to_device(anchors)]]
    directions, labels = (
        endpoints[0] - endpoints[1],
        _compute_part_labels(bounds, backend),
    )

    def project_chunk(chunk: slice) -> Array:
        points = sketch.take(order[chunk], axis=0)
        return dot_rows(points, directions.take(labels[chunk], axis=0))

    chunk_size = min(backend.hardware.tile_entries // 8, sketch.size // 2) // len(
        sketch.T
    )
    return xp.concatenate(
        list(backend.map(project_chunk, split_range(len(order), chunk_size)))
    )


def _project_in_feature_space(
    operator: Operator, order: Array, bounds: Index, anchors: Index
) -> Array:
    order = operator.backend.to_host(order)
    blocks = (
        operator.compute_kernel_block(order[start:stop], order[endpoints])
        for (start, stop), endpoints in zip(pairwise(bounds), anchors.T, strict=True)
    )
    return operator.backend.xp.concatenate([each[:, 0] - each[:, 1] for each in blocks])


def _compute_part_labels(bounds: Index, backend: Backend) -> Array:
    """Return each sample's part index, in a dtype small enough for radix sort."""
    starts = backend.xp.zeros(int(bounds[-1]), np.min_scalar_type(len(bounds)))
    starts[backend.to_device(bounds[1:-1])] = 1
    return backend.xp.cumsum(starts, dtype=starts.dtype)

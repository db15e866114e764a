"""Divides ``max_memory`` into pools, and splits work into tasks that fit them."""

import sys
from dataclasses import dataclass, replace
from math import ceil, inf
from typing import Literal

from .._arrays import Array, InputMatrix, find_memory_map, split_range
from ..backends import Backend
from ..backends._memory import count_sibling_processes
from ..backends.cpu.threads import count_running_jobs
from .rows import get_row_bytes

type MemoryPool = Literal["scratch", "panel", "features", "blocks", "directions"]

_POOL_PERCENTAGES: dict[MemoryPool, int] = {
    "scratch": 10,  # tiles being evaluated, and streamed samples
    "panel": 36,  # a batch against the earlier samples
    "features": 30,  # Φ, and before it the choice of the subsample
    "blocks": 20,  # Cholesky factors
    "directions": 4,  # search directions of earlier epochs
}

# Several tasks per worker, so that all finish together, but none so small that
# dispatching it costs as much as computing it.
_TASKS_PER_WORKER = 4
_MIN_TASK_ENTRIES = 2**16

_MIN_BYTES_TO_QUERY_MEMORY = 2**25  # a smaller fit is faster than the query


@dataclass(frozen=True)
class Budget:
    """A backend's working memory in bytes. ``budget[pool]`` is one pool's part."""

    backend: Backend
    total: int
    is_streaming: bool = False
    """Whether X is too large to copy, and must be read in chunks."""
    is_automatic: bool = False
    """Whether it may expand to the free memory if a solve requires that."""
    sample_bytes: int = 0
    """The part of ``max_memory`` that the samples take on a device, unless streamed."""
    requested_bytes: int | None = None
    """``max_memory`` in bytes, for error messages. None is "auto"."""

    @classmethod
    def from_input(
        cls, X: InputMatrix, backend: Backend, requested_bytes: int | None
    ) -> Budget:
        """Return the budget in addition to X, and decide whether to stream X.

        Copies of an X that is already resident in host memory are not counted.
        """
        hardware, is_automatic = backend.hardware, requested_bytes is None
        limit = requested_bytes or hardware.default_memory or inf
        # X, its embedding, and a copy of that in an epoch's order.
        sample_bytes = hardware.row_copies * X.shape[0] * get_row_bytes(X)
        # A float64 copy of 8-bit or 16-bit features would be far larger than X.
        is_compact = X.dtype.itemsize < 4 and not is_automatic
        is_resident = hardware.on_host and not is_compact and find_memory_map(X) is None
        is_negligible = sample_bytes + 48 * X.shape[0] ** 2 < _MIN_BYTES_TO_QUERY_MEMORY
        if is_resident and is_negligible and limit < inf:
            return cls(
                backend,
                int(limit),
                is_automatic=is_automatic,
                requested_bytes=requested_bytes,
            )
        free_bytes = (
            _get_free_memory_per_job(backend) if is_automatic else backend.free_memory()
        )
        total = int(
            min(
                limit,
                free_bytes * (_get_usable_fraction(backend) if is_automatic else 1),
            )
        )
        device_bytes = 0 if hardware.on_host else sample_bytes
        is_streaming = sample_bytes > (free_bytes if is_resident else total) // 2
        if not is_streaming:
            total = min(total - device_bytes, free_bytes - sample_bytes)
        return cls(
            backend, total, is_streaming, is_automatic, device_bytes, requested_bytes
        )

    def expand_to_available_memory(self) -> Budget:
        """Return the budget with all that it may take, if it is automatic."""
        if not self.is_automatic:
            return self
        return replace(
            self,
            total=max(
                self.total,
                int(
                    _get_free_memory_per_job(self.backend)
                    * _get_usable_fraction(self.backend)
                ),
            ),
            is_automatic=False,
        )

    def __getitem__(self, pool: MemoryPool) -> int:
        return self.total * _POOL_PERCENTAGES[pool] // 100

    def reserve_cached_kernel(self, byte_count: int) -> Budget:
        """Return the budget that remains after caching K, which needs no panel."""
        return replace(
            self,
            total=100 * (self.total - byte_count) // (100 - _POOL_PERCENTAGES["panel"]),
        )

    def get_task_entries(
        self, total_entries: int = sys.maxsize, size_factor: int = 1
    ) -> int:
        """Return the kernel entries per task. ``size_factor`` scales the tile size."""
        hardware = self.backend.hardware
        # Evaluating a tile may take a float64 temporary of its size, or two.
        max_entries = self["scratch"] // (2 * 24 * hardware.workers)
        entries = size_factor * min(hardware.tile_entries, max_entries)
        if hardware.workers > 1:
            balanced_entries = total_entries // (_TASKS_PER_WORKER * hardware.workers)
            entries = min(
                entries, max(balanced_entries, size_factor * _MIN_TASK_ENTRIES)
            )
        return max(entries, 1)

    def split_rows(self, height: int, width: int, size_factor: int = 1) -> list[slice]:
        """Split the rows of a ``height`` by ``width`` block into tasks."""
        return split_range(
            height, self.get_task_entries(height * width, size_factor) // max(width, 1)
        )

    def multiply_matrix(self, matrix: Array, coef: Array) -> Array:
        """Return matrix @ coef in float64, in parallel over the rows."""
        backend, coef = self.backend, coef.astype(matrix.dtype, copy=False)
        out = backend.xp.empty((len(matrix), coef.shape[1]))

        def multiply_chunk(chunk: slice) -> None:
            out[chunk] = backend.thin_product(matrix[chunk], coef)

        list(
            backend.map(
                multiply_chunk,
                self.split_rows(len(matrix), matrix.shape[1], size_factor=8),
            )
        )
        return out

    def can_allocate(self, byte_count: int) -> bool:
        return (
            byte_count <= self.total
            or byte_count <= self.expand_to_available_memory().total
        )

    def require_bytes(self, byte_count: int, subject: str, alternative: str) -> None:
        """Raise before allocating, if ``subject`` needs more than the budget allows."""
        if not self.can_allocate(byte_count):
            available = self.expand_to_available_memory().total + self.sample_bytes * (
                not self.is_streaming
            )
            required = byte_count + self.sample_bytes * (
                byte_count >= self.sample_bytes
            )
            raise ValueError(
                f'{subject} requires max_memory="{format_bytes(required)}", but '
                f"max_memory={self.requested_bytes or 'auto'!r} and the free memory "
                f"allow {format_bytes(available)}. {alternative}, or increase "
                "max_memory."
            )

    def reserve_bytes(self, byte_count: int) -> Budget:
        """Subtract ``byte_count``. An automatic budget takes it from free memory."""
        if byte_count <= self.total // 100:
            return self
        return replace(
            self,
            total=min(self.total, self.expand_to_available_memory().total - byte_count),
        )

    @staticmethod
    def compute_min_total(pool: MemoryPool, byte_count: int) -> int:
        """Return the smallest total that gives ``pool`` at least ``byte_count``."""
        return -(-100 * byte_count // _POOL_PERCENTAGES[pool])


def _get_usable_fraction(backend: Backend) -> float:
    """Return how much of the free memory "auto" may take. Other programs share RAM."""
    return 0.5 if backend.hardware.on_host else 1


def _get_free_memory_per_job(backend: Backend) -> int:
    """Return the free memory, divided among the workers of a parallel search."""
    return backend.free_memory() // (
        count_sibling_processes() * max(count_running_jobs(), 1)
    )


def format_bytes(byte_count: int) -> str:
    """Format a size as a value of ``max_memory``, rounded up."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6)):
        if byte_count >= 10 * scale:
            return f"{ceil(byte_count / scale)}{unit}"
    return f"{ceil(byte_count / 1000)}kB"

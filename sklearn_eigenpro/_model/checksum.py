"""Detects changes to training samples that a model shares with its caller."""

import mmap
import os
import zlib
from contextlib import suppress

import numpy as np
from scipy import sparse

from .._arrays import HostArray, InputMatrix, find_memory_map, split_range

_SUBSAMPLE_BYTES = 2**17


class ChecksumGuard:
    """Verifies a subsample each time, and all of a mapped file that was modified."""

    def __init__(self, X: InputMatrix) -> None:
        self.X, self._memory_map = X, find_memory_map(X)
        self._values = values = X.data if sparse.issparse(X) else X
        count = max(_SUBSAMPLE_BYTES * len(values) // max(values.nbytes, 1), 16)
        self._subsample = values[:: len(values) // count + 1]
        self._subsample_checksum = _compute_checksum(self._subsample)
        self._file_status = self._read_file_status()
        self._checksum = None if self._memory_map is None else _compute_checksum(values)

    def verify_samples(self) -> None:
        if not self._is_unchanged():
            raise ValueError(
                "X has changed since fit, and with copy_X=False the model has no copy "
                "of it. Restore X, or fit again."
            )

    def _is_unchanged(self) -> bool:
        if (status := self._read_file_status()) != self._file_status:
            # Reading past the end of a truncated file would kill the process.
            if (
                status[0] < self._file_status[0]
                or _compute_checksum(self._values) != self._checksum
            ):
                return False
            self._file_status = self._file_status[0], status[1]
        return _compute_checksum(self._subsample) == self._subsample_checksum

    def _read_file_status(self) -> tuple[int, int]:
        """Return the mapped file's size and modification time."""
        size = time = 0
        if self._memory_map is not None and isinstance(
            self._memory_map.base, mmap.mmap
        ):
            size = self._memory_map.base.size()
            with suppress(OSError, TypeError):  # the file may have been unlinked
                time = os.stat(self._memory_map.filename).st_mtime_ns
        return size, time


def _compute_checksum(values: HostArray) -> int:
    total = 0
    for chunk in split_range(len(values), 2**16 * len(values) // max(values.size, 1)):
        total = zlib.crc32(np.ascontiguousarray(values[chunk]).data, total)
    return total

"""Compute backends (NumPy, CuPy, Dask) and the protocol for custom backends."""

from ._formula import Formula, Pairing, Points
from ._protocol import Backend, Cluster, Hardware
from .cpu.backend import NumpyBackend, is_device_array, move_to_host
from .cuda.backend import CupyBackend
from .dask.backend import DaskBackend

# Pickles record the module path, so it must not depend on the private layout.
for _backend in (CupyBackend, DaskBackend, NumpyBackend):
    _backend.__module__ = __name__

__all__ = [
    "Backend",
    "Cluster",
    "CupyBackend",
    "DaskBackend",
    "Formula",
    "Hardware",
    "NumpyBackend",
    "Pairing",
    "Points",
    "is_device_array",
    "move_to_host",
]

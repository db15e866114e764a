"""Benchmarks. Run one from a clone, as in ``python -m benchmarks.real_data``."""

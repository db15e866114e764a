"""The CPU backend: NumPy and SciPy on a thread pool, and Numba for large jobs."""

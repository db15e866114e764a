"""The GPU backend: CuPy with custom CUDA kernels."""

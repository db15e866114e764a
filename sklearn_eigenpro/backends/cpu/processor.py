"""CPU feature detection. A query imports LLVM, but not Numba."""

from functools import cache

lazy from llvmlite import binding


def get_max_direct_bytes() -> int:
    """Return the bytes per sample up to which direct differences outperform GEMM."""
    # A panel of points must fit in L1 cache. With AVX2, GEMM is faster well below that.
    return 160 if has_avx512() else 64


def has_avx512() -> bool:
    return _has_cpu_feature("avx512f")


def has_avx512_vnni() -> bool:
    """Return whether the CPU has AVX-512 VNNI: 32 int16 multiply-adds at once."""
    return _has_cpu_feature("avx512vnni")


@cache
def _has_cpu_feature(feature: str) -> bool:
    return bool(binding.get_host_cpu_features().get(feature))

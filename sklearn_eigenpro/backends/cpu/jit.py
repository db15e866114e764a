"""Shared Numba utilities: disk caching, stack allocation and vectorizable profiles."""

import hashlib
import math
from functools import cache
from importlib.resources import files
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable
from numpy.typing import DTypeLike

from ..._arrays import FLOAT32, DType, HostArray

_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "nsz", "nnan"},
    "error_model": "numpy",
}
inlined = register_jitable(forceinline=True, **_OPTIONS)


def compile_loop(loop: Any, signature: tuple[Any, ...], *variant: str) -> Any:
    """Compile ``loop`` eagerly, or load it from the disk cache.

    ``variant`` identifies the values that ``loop`` closes over.
    """
    if numba.config.DISABLE_JIT:
        return loop
    # Numba names cache files after the function, so each variant needs its own name, or
    # concurrent processes could overwrite each other's code. Numba detects changes only
    # in the loop's own file, so the key includes the shared files.
    shared_files = (files(__package__) / name for name in ("jit.py", "microkernel.py"))
    key = repr((signature, variant, *(file.read_bytes() for file in shared_files)))
    digest = hashlib.sha256(key.encode()).hexdigest()
    loop.__qualname__ = f"{loop.__name__}_{digest[:16]}"
    try:
        return _load_or_compile(loop, signature)
    except RuntimeError, OSError:  # no writable cache directory
        return numba.njit([signature], nogil=True, **_OPTIONS)(loop)


def _load_or_compile(loop: Any, signature: tuple[Any, ...]) -> Any:
    compiled = numba.njit(nogil=True, cache=True, **_OPTIONS)(loop)
    try:
        compiled.compile(signature)
    except Exception:  # unpickling a corrupt cache file can raise any error
        compiled.recompile()  # clears the cache
        compiled.compile(signature)
    compiled.disable_compile()
    return compiled


def make_input_type(dtype: DTypeLike, ndim: int) -> Any:
    """Return the Numba type of a read-only C-contiguous array."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)


def make_output_type(dtype: DTypeLike, ndim: int = 2) -> Any:
    """Return the Numba type of a writable C-contiguous array."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")


@inlined
def allocate_aligned(like: HostArray, size: int) -> HostArray:
    """Allocate at least ``size`` zeros, aligned to a cache line.

    A load that spans two cache lines costs twice as much.
    """
    memory = np.zeros(size + 64, like.dtype)
    return memory[-np.intp(memory.ctypes.data) % 64 // memory.itemsize :]


def profile(t: Any, source: str) -> Any:
    """Evaluate ``Formula.source`` at ``t``. Callable only from compiled code."""
    raise NotImplementedError


@overload(profile, prefer_literal=True, jit_options={**_OPTIONS, "forceinline": True})
def _overload_profile(t, source):  # type: ignore[no-untyped-def]
    dtype = np.dtype(t.name)
    namespace = {"T": dtype.type, "exp": _build_exp(dtype), "fmin": _fmin}
    namespace |= {"log": _build_log(dtype), "sqrt": math.sqrt, "tanh": math.tanh}
    return eval(f"lambda t, source: {source.literal_value}", namespace)


@inlined
def _fmin(a: Any, b: Any) -> Any:
    return a if a < b else b


@cache
def _build_exp(dtype: DType) -> Any:
    """Build a vectorizable exp whose results are clamped to the normal range."""
    T = dtype.type
    # exp(x) = 2^n (1 + f p(f)) with integer n and |f| <= 1/2, so exp(0) is exactly 1.
    p = np.polynomial.Chebyshev.interpolate(
        lambda f: np.expm1(f * math.log(2)) / f,
        deg=5 if dtype == FLOAT32 else 11,
        domain=[-0.5, 0.5],
    )
    coefficients = p.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(T)
    (leading_odd, leading_even), *lower_terms = map(tuple, coefficients.reshape(-1, 2))
    pairs, one = tuple(lower_terms), T(1)
    bound = T(-math.log(np.finfo(dtype).tiny) - 1)
    log2e = T(math.log2(math.e))
    # Adding this constant rounds to an integer and leaves it in the low mantissa bits.
    rounding_constant = T(1.5 * 2.0 ** np.finfo(dtype).nmant)

    @inlined
    def exp(x: Any) -> Any:
        x = -_fmin(-_fmin(x, bound), bound)
        shifted = x * log2e + rounding_constant
        f = x * log2e - (shifted - rounding_constant)
        # Second-order Horner scheme, which halves the dependency chain.
        value, square = leading_odd * f + leading_even, f * f
        for odd, even in pairs:
            value = value * square + (odd * f + even)
        return _add_to_exponent(value * f + one, shifted)

    return exp


@cache
def _build_log(dtype: DType) -> Any:
    """Build a vectorizable log of positive normal numbers."""
    T = dtype.type
    # log(2^n m) = n log 2 + 2 artanh(s), with m in [1/√2, √2) and s = (m - 1)/(m + 1).
    p = np.polynomial.Chebyshev.interpolate(
        lambda u: 2 * np.arctanh(np.sqrt(u)) / np.sqrt(u),
        deg=3 if dtype == FLOAT32 else 7,
        domain=[0, (3 - 8**0.5) ** 2],
    )
    coefficients = p.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(T)
    (leading_odd, leading_even), *lower_terms = map(tuple, coefficients.reshape(-1, 2))
    pairs, one, log2 = tuple(lower_terms), T(1), T(math.log(2))

    @inlined
    def log(x: Any) -> Any:
        mantissa, exponent = _split_exponent(x)
        s = (mantissa - one) / (mantissa + one)
        u = s * s
        value, square = leading_odd * u + leading_even, u * u
        for odd, even in pairs:
            value = value * square + (odd * u + even)
        return exponent * log2 + s * value

    return log


@intrinsic
def _split_exponent(_context, value):  # type: ignore[no-untyped-def]
    """Return m in [1/√2, √2) and the integer n, as floats, with ``value = m 2^n``."""
    integer, info = ir.IntType(value.bitwidth), np.finfo(value.name)
    one, lowest, power = (
        np.array([1, 0.5**0.5, 2.0**info.nmant], value.name)
        .view(f"int{value.bitwidth}")
        .tolist()
    )

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real = args[0].type
        bits = builder.add(builder.bitcast(args[0], integer), integer(one - lowest))
        mantissa = builder.add(
            builder.and_(bits, integer(2**info.nmant - 1)), integer(lowest)
        )
        # AVX2 cannot convert 64-bit integers, so n goes into the low bits of a float.
        shifted = builder.or_(builder.lshr(bits, integer(info.nmant)), integer(power))
        exponent = builder.fsub(
            builder.bitcast(shifted, real), real(2.0**info.nmant + info.maxexp - 1)
        )
        return context.make_tuple(
            builder, signature.return_type, [builder.bitcast(mantissa, real), exponent]
        )

    return types.UniTuple(value, 2)(value), codegen


@intrinsic
def _add_to_exponent(_context, value, shifted):  # type: ignore[no-untyped-def]
    """Return ``value * 2**n`` for the integer n in the low bits of ``shifted``."""
    integer = ir.IntType(value.bitwidth)
    mantissa_bits = integer(np.finfo(value.name).nmant)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, power = (builder.bitcast(arg, integer) for arg in args)
        scaled = builder.add(bits, builder.shl(power, mantissa_bits))
        return builder.bitcast(scaled, args[0].type)

    return value(value, value), codegen


@intrinsic(prefer_literal=True)
def allocate_on_stack(_context, like, size):  # type: ignore[no-untyped-def]
    """Allocate stack memory, which LLVM knows to alias no other array."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(like.dtype)
        memory = cgutils.alloca_once(builder, item, size=size.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(like.dtype)(like, size), codegen


@intrinsic
def prefetch_address(_context, address):  # type: ignore[no-untyped-def]
    """Start loading the cache line at an integer address."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, flag = cgutils.voidptr_t, cgutils.int32_t
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag]),
            "llvm.prefetch.p0",
        )
        # The flags mean: for reading, into every cache level, as data.
        builder.call(
            function, [builder.inttoptr(args[0], pointer), *map(flag, (0, 3, 1))]
        )

    return types.void(address), codegen

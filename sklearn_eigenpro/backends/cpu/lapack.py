"""Cholesky factorization and triangular solves that release the GIL.

SciPy's Python wrappers hold the GIL and copy strided views, so these functions call its
Cython entry points. Matrices are row-major, so Fortran reads their transposes: the
lower triangle here is LAPACK's upper triangle.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from ..._arrays import FLOAT32, HostArray, split_range
from .threads import ThreadPool

# LAPACK's integers have 32 or 64 bits. On little-endian CPUs, int64 serves for both.
_Integer = ctypes.c_int64 if sys.byteorder == "little" else ctypes.c_int

_PANEL_WIDTH = 256
_MAX_UNBLOCKED_SIZE, _MIN_MEMORY_BOUND_SIZE = 4096, 1500


def cholesky(
    matrix: HostArray, downdate: HostArray | None, threads: ThreadPool
) -> None:
    """Overwrite the lower triangle with the factor of the downdated matrix."""
    if downdate is not None and downdate.size:
        _subtract_gram(matrix, np.ascontiguousarray(downdate, matrix.dtype))

    # A blocked factorization is parallel, and handles KeyboardInterrupt between panels.
    is_unblocked = threads.available == 1 and len(matrix) <= _MAX_UNBLOCKED_SIZE
    for panel in split_range(
        len(matrix), len(matrix) if is_unblocked else _PANEL_WIDTH
    ):
        factored = matrix[panel, : panel.start]
        diagonal_block = matrix[panel, panel]
        _subtract_gram(diagonal_block, factored)
        info = _Integer()
        _call_routine("potrf", "U", len(diagonal_block), diagonal_block, info)
        if info.value or not np.isfinite(diagonal_block[-1, -1]):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

        below = matrix[panel.stop :]

        def eliminate_rows(rows: slice, panel: slice = panel) -> None:
            row_block = matrix[panel.stop :][rows]
            _eliminate_panel(matrix[panel, : panel.stop], row_block[:, : panel.stop])

        rows_per_thread = -(-len(below) // threads.available)
        list(
            threads.map(
                eliminate_rows, split_range(len(below), max(rows_per_thread, 64))
            )
        )


def solve_triangular(
    factor: HostArray, rhs: HostArray, transpose: bool, threads: ThreadPool
) -> HostArray:
    """Return L⁻¹ rhs or L⁻ᵀ rhs in the layout of ``rhs``, to avoid a transpose."""
    if factor.strides[1] != factor.itemsize:  # LAPACK accepts a gap between rows
        factor = np.ascontiguousarray(factor)
    out = np.array(rhs, dtype=factor.dtype, order="K")
    order, n_columns = out.shape
    # Fortran reads a row-major rhs as its transpose, which is solved from the right.
    left_trans, right_trans = ("N", "T") if transpose else ("T", "N")

    def solve_columns(columns: slice) -> None:
        block, count = out[:, columns], columns.stop - columns.start
        if out.flags.f_contiguous:
            _call_routine(
                "trsm", "L", "U", left_trans, "N", order, count, 1.0, factor, block.T
            )
        else:
            _call_routine(
                "trsm", "R", "U", right_trans, "N", count, order, 1.0, factor, block
            )

    def solve_vector(column: int) -> None:
        vector = np.ascontiguousarray(out[:, column])
        _call_routine("trsv", "U", left_trans, "N", order, factor, vector, 1)
        out[:, column] = vector

    if order and n_columns == 1:
        _call_routine("trsv", "U", left_trans, "N", order, factor, out[:, 0], 1)
    elif (
        n_columns == 2 and order > _MIN_MEMORY_BOUND_SIZE
    ):  # trsm would pack the factor
        list(threads.map(solve_vector, range(2)))
    elif order:
        columns_per_thread = -(-n_columns // threads.available)
        list(
            threads.map(
                solve_columns, split_range(n_columns, max(columns_per_thread, 64))
            )
        )
    return out


def invert_from_cholesky(factor: HostArray) -> HostArray:
    """Return (LLᵀ)⁻¹, overwriting L."""
    _call_routine("potri", "U", len(factor), factor, _Integer())
    return np.where(np.tri(len(factor), dtype=bool), factor, factor.T)


def invert_triangular(factor: HostArray) -> HostArray:
    """Return L⁻¹, with zeros above the diagonal."""
    out = np.tril(factor)
    _call_routine("trtri", "U", "N", len(out), out, _Integer())
    return out


def _subtract_gram(matrix: HostArray, rows: HostArray) -> None:
    """Subtract ``rows @ rows.T`` from the lower triangle of ``matrix``."""
    if rows.size:
        _call_routine(
            "syrk", "U", "T", len(matrix), rows.shape[1], -1.0, rows, 1.0, matrix
        )


def _eliminate_panel(factor_rows: HostArray, row_block: HostArray) -> None:
    """Overwrite the last column panel of ``row_block`` with the factor's entries."""
    width, height = len(factor_rows), len(row_block)
    panel_start = factor_rows.shape[1] - width
    target = row_block[:, panel_start:]
    if panel_start:
        operands = (factor_rows[:, :panel_start], row_block[:, :panel_start])
        _call_routine(
            "gemm", "T", "N", width, height, panel_start, -1.0, *operands, 1.0, target
        )
    _call_routine(
        "trsm",
        "L",
        "U",
        "T",
        "N",
        width,
        height,
        1.0,
        factor_rows[:, panel_start:],
        target,
    )


def _call_routine(routine: str, *arguments: Any) -> None:
    """Call a BLAS or LAPACK routine, passing all arguments by reference.

    A matrix expands to its address and its leading dimension.
    """
    is_float32 = (
        next(a for a in arguments if isinstance(a, np.ndarray)).dtype == FLOAT32
    )
    real_type = ctypes.c_float if is_float32 else ctypes.c_double
    pointers: list[Any] = []
    for argument in arguments:
        match argument:
            case str():
                pointers.append(argument.encode())
            case int():
                pointers.append(ctypes.byref(_Integer(argument)))
            case float():
                pointers.append(ctypes.byref(real_type(argument)))
            case ctypes.c_int64() | ctypes.c_int():
                pointers.append(ctypes.byref(argument))
            case np.ndarray(ndim=1):
                pointers.append(argument.ctypes.data)
            case np.ndarray():
                leading_dimension = max(
                    argument.strides[0] // argument.itemsize, argument.shape[1]
                )
                pointers += [
                    argument.ctypes.data,
                    ctypes.byref(_Integer(leading_dimension)),
                ]
    _load_routine(("s" if is_float32 else "d") + routine, len(pointers))(*pointers)


@cache
def _load_routine(name: str, n_arguments: int) -> Any:
    capsule = {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    get_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)
    return prototype(get_address(capsule, get_name(capsule)))

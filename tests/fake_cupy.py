"""A strict NumPy-based fake of ``cupy``, for machines without a GPU.

It provides only the names and keywords listed here, which a test checks against the
real library. It rejects what CuPy rejects, and also operations for which CuPy would
return a wrong result or transfer data implicitly. It counts transfers and bytes.
"""

import ctypes
import operator
import re
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

# Functions that only forward to NumPy, with the keywords that may be used.
FORWARDED = {
    "argsort": ("kind",),
    "ascontiguousarray": ("dtype",),
    "clip": ("out",),
    "concatenate": (),
    "cumsum": ("dtype",),
    "empty": (),
    "eye": ("dtype",),
    "matmul": ("out",),
    "ones": (),
    "sort": ("axis",),
    "sqrt": (),
    "stack": (),
    "tril": (),
    "where": (),
    "zeros": (),
    "zeros_like": (),
    "linalg.qr": (),
}
METHODS = {
    "all": ("axis",),
    "any": ("axis",),
    "argmax": ("axis",),
    "astype": ("copy", "order"),
    "copy": (),
    "diagonal": (),
    "max": ("axis",),
    "mean": ("axis",),
    "min": (),
    "reshape": (),
    "sum": ("axis", "keepdims"),
    "swapaxes": (),
    "take": ("axis",),
    "view": (),
}
# Names with a custom implementation, and the keywords that they accept.
EMULATED = {
    "cupy.asarray": (),
    "cupy.asnumpy": (),
    "cupy.RawModule": ("code", "options"),
    "cupy.RawModule.get_function": (),
    "cupy.ndarray.get": (),
    "cupy.cublas.syrk": ("out", "alpha", "beta", "lower"),
    "cupy.cuda.memory.OutOfMemoryError": (),
    "cupy.cuda.Device": (),
    "cupy.cuda.cublas.gemmEx": (),
    "cupy.cuda.device.get_cublas_handle": (),
    "cupy.ndarray.data": (),
    "cupy.ndarray.device": (),
    "cupy.get_default_pinned_memory_pool": (),
    "cupy.cuda.PinnedMemoryPool.free_all_blocks": (),
    "cupy.cuda.runtime.getDevice": (),
    "cupy.cuda.runtime.getDeviceCount": (),
    "cupy.cuda.runtime.memGetInfo": (),
    "cupy.get_default_memory_pool": (),
    "cupy.cuda.MemoryPool.free_all_blocks": (),
    "cupy.cuda.MemoryPool.free_bytes": (),
    "cupy.cuda.MemoryPool.get_limit": (),
    "cupy.cuda.MemoryPool.used_bytes": (),
    "cupy.linalg.cholesky": (),
    "cupy.linalg.eigh": (),
    "cupy.linalg.inv": (),
    "cupyx.errstate": ("linalg",),
    "cupyx.scipy.linalg.solve_triangular": ("trans", "overwrite_b"),
}
CONSTANTS = {
    "cublas.CUBLAS_OP_N": 0,
    "cublas.CUBLAS_OP_T": 1,
    "cublas.CUBLAS_COMPUTE_32F": 68,
    "cublas.CUBLAS_GEMM_DEFAULT": -1,
    "runtime.CUDA_R_32F": 0,
    "runtime.CUDA_R_16F": 2,
}


class OutOfMemoryError(MemoryError):
    pass


@dataclass
class Device:
    """The fake device's counters and memory pool."""

    capacity: int = 2**32
    unreported_bytes: int = 0  # bytes in use that memGetInfo reports as free
    allocated_bytes: int = 0
    cached_bytes: int = 0
    peak: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    pinned_bytes: int = 0  # cached host buffers of uploads
    max_eigh_rows: int = 25_000
    launches: int = 0
    tensor_products: int = 0
    exact_sum_terms: int = 512  # terms before a tensor core truncates its sum
    raises_linalg: bool = False
    current: int = 0  # one of two devices

    @contextmanager
    def select(self, device_id):
        previous, self.current = self.current, device_id
        try:
            yield
        finally:
            self.current = previous

    def allocate(self, owner):
        if self.allocated_bytes + owner.nbytes > self.capacity - self.unreported_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {owner.nbytes} bytes")
        self.allocated_bytes += owner.nbytes
        self.cached_bytes = max(self.cached_bytes - owner.nbytes, 0)
        self.peak = max(self.peak, self.allocated_bytes)
        _allocation_ids.add(id(owner))
        weakref.finalize(owner, self._free_allocation, id(owner), owner.nbytes)

    def _free_allocation(self, key, size):
        _allocation_ids.discard(key)
        self.allocated_bytes -= size
        self.cached_bytes += size

    def free_all_blocks(self):
        self.cached_bytes = 0

    def free_bytes(self):
        return self.cached_bytes

    def used_bytes(self):
        return self.allocated_bytes

    def get_limit(self):
        return 0


_allocation_ids = set()
device = Device()


class ndarray:
    """A device array, which cannot be converted implicitly to a NumPy array."""

    __cuda_array_interface__ = None
    __hash__ = None

    def __init__(self, data):
        self._data = owner = np.asarray(data)
        self._device_id = device.current
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in _allocation_ids:
            device.allocate(owner)

    shape = property(lambda self: self._data.shape)
    ndim = property(lambda self: self._data.ndim)
    size = property(lambda self: self._data.size)
    dtype = property(lambda self: self._data.dtype)
    data = property(lambda self: SimpleNamespace(ptr=self._data.ctypes.data))
    device = property(lambda self: device.select(self._device_id))
    T = property(lambda self: ndarray(self._data.T))

    def get(self):
        device.downloads += 1
        device.downloaded_bytes += self._data.nbytes
        return self._data.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        assert method == "__call__"
        return _wrap_numpy_function(ufunc, ())(*inputs, **kwargs)

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        raise TypeError("Iterating over a device array launches a kernel per row.")

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __getitem__(self, key):
        return ndarray(
            self._data[_unwrap_arrays(key)]
        )  # NumPy rejects what CuPy would wrap

    def __setitem__(self, key, value):
        key = _unwrap_arrays(key)
        parts = key if isinstance(key, tuple) else (key,)
        fancy = [part for part in parts if isinstance(part, np.ndarray)]
        if (
            fancy
            and fancy[0].size
            and len(np.unique(np.stack(fancy), axis=1).T) != len(fancy[0])
        ):
            raise IndexError("Writing through repeated indices is undefined.")
        self._data[key] = _unwrap_arrays(value)


def _unwrap_arrays(value):
    if isinstance(value, ndarray):
        assert value._device_id == device.current, (
            "An array of another device was used."
        )
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was mixed with device arrays.")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap_arrays, value))
    return value


def _wrap_numpy_function(function, keywords):
    def wrapper(*args, **kwargs):
        assert set(kwargs) <= set(keywords), f"unlisted keyword among {set(kwargs)}"
        with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
            result = function(
                *_unwrap_arrays(args),
                **{k: _unwrap_arrays(v) for k, v in kwargs.items()},
            )
        if isinstance(result, tuple):
            return tuple(map(ndarray, result))
        return ndarray(result)  # reductions give 0-d arrays, not scalars

    return wrapper


def _add_methods():
    for name, keywords in METHODS.items():
        setattr(
            ndarray, name, _wrap_numpy_function(getattr(np.ndarray, name), keywords)
        )
    for name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"]:
        setattr(
            ndarray, f"__{name}__", _wrap_numpy_function(getattr(operator, name), ())
        )
    for name in ["add", "sub", "mul", "truediv", "pow", "matmul"]:
        function = getattr(operator, name)
        setattr(ndarray, f"__{name}__", _wrap_numpy_function(function, ()))
        setattr(
            ndarray,
            f"__i{name}__",
            _wrap_numpy_function(getattr(operator, f"i{name}"), ()),
        )
        setattr(
            ndarray,
            f"__r{name}__",
            _wrap_numpy_function(lambda a, b, f=function: f(b, a), ()),
        )


_add_methods()


def asarray(array):
    if isinstance(array, ndarray):
        return array
    assert isinstance(array, np.ndarray)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    device.uploads += 1
    device.uploaded_bytes += array.nbytes
    device.pinned_bytes = max(device.pinned_bytes, 2 ** array.nbytes.bit_length())
    return ndarray(np.array(array))


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def cholesky(matrix):
    if matrix.ndim == 3:
        return ndarray([cholesky(matrix[i])._data for i in range(len(matrix))])
    (potrf,) = scipy.linalg.get_lapack_funcs(["potrf"], [_unwrap_arrays(matrix)])
    factor, info = potrf(_unwrap_arrays(matrix), lower=True)
    if device.raises_linalg:
        device.downloads += 1
        if info and not np.isnan(_unwrap_arrays(matrix)).any():  # NaN passes as success
            raise np.linalg.LinAlgError("Error reported by potrf in cuSOLVER.")
    return ndarray(np.ascontiguousarray(factor))  # on failure: finite, and wrong


def eigh(matrix):
    assert device.raises_linalg, "eigh would fail silently"
    if len(matrix) > device.max_eigh_rows:
        raise RuntimeError("CUSOLVER_STATUS_INVALID_VALUE")
    _workspace = ndarray(np.empty((4, *matrix.shape), matrix.dtype))
    return _wrap_numpy_function(np.linalg.eigh, ())(matrix)


def syrk(trans, a, out, alpha, beta, lower):
    assert (trans, beta, lower) == ("N", 1.0, True)
    assert a.dtype == out.dtype
    assert _unwrap_arrays(out).flags.c_contiguous
    _unwrap_arrays(out)[...] += alpha * np.tril(_unwrap_arrays(a) @ _unwrap_arrays(a).T)


def inv(stack):
    (gesv,) = scipy.linalg.get_lapack_funcs(["gesv"], [_unwrap_arrays(stack)])
    identity = np.eye(stack.shape[1], dtype=stack.dtype)
    return ndarray([gesv(matrix, identity)[2] for matrix in _unwrap_arrays(stack)])


def solve_triangular(a, b, trans, overwrite_b):
    assert _unwrap_arrays(a).flags.f_contiguous, (
        "CuPy would copy this factor on every call"
    )
    assert a.dtype == b.dtype
    solution = scipy.linalg.solve_triangular(
        _unwrap_arrays(a), _unwrap_arrays(b), trans, check_finite=False
    )
    return ndarray(np.asfortranarray(solution))


def gemmEx(handle, trans_a, trans_b, m, n, k, alpha, *operands):
    """Compute column-major C = alpha AᵀB from float16, with truncated float32 sums."""
    (a, a_type, lda), (b, b_type, ldb) = operands[:3], operands[3:6]
    beta, c, c_type, ldc, compute, algorithm = operands[6:]
    assert (trans_a, trans_b, a_type, b_type, c_type) == (1, 0, 2, 2, 0)
    assert (compute, algorithm, _view_memory(beta, "f").item()) == (68, -1, 0)
    assert not any([a % 16, b % 16, lda % 8, ldb % 8]), "too slow for tensor cores"
    A, B = (
        _view_memory(a, "e", m, k, lda).astype("d"),
        _view_memory(b, "e", n, k, ldb).astype("d"),
    )
    total = np.zeros((n, m))
    for first in range(0, k, device.exact_sum_terms):
        terms = slice(first, first + device.exact_sum_terms)
        total += B[:, terms] @ A[:, terms].T
        total.view(np.int64)[...] &= -(2**29)
    _view_memory(c, "f", n, m, ldc)[...] = _view_memory(alpha, "f") * total
    device.tensor_products += 1


def _view_memory(address, dtype, height=1, width=1, stride=1):
    size = np.dtype(dtype).itemsize
    length = ((height - 1) * stride + width) * size
    memory = (ctypes.c_char * length).from_address(address)
    return np.ndarray((height, width), dtype, memory, strides=(stride * size, size))


@contextmanager
def errstate(linalg):
    previous, device.raises_linalg = device.raises_linalg, linalg == "raise"
    try:
        yield
    finally:
        device.raises_linalg = previous


class RawModule:
    """Emulates each CUDA kernel in NumPy, with the profile from the CUDA source.

    It validates each launch: argument types, contiguity and the grid size.
    """

    def __init__(self, code, options):
        self._code, self._fast_math = code, options == ("--use_fast_math",)
        self._macros = dict(re.findall(r"^#define (\w+) (.*)$", code, re.MULTILINE))
        self._type = {"float": np.float32, "double": np.float64}[self._macros["T"]]
        self._metric = "sqeuclidean" if self._macros["SQUARED"] == "1" else "cityblock"

    def get_function(self, name):
        declaration = re.search(rf"void {name}\(([^)]*)\)", self._code)[1].split(",")

        def launch(grid, block, arguments):
            assert block == (int(self._macros["THREADS"]),)
            assert min(grid) >= 1
            for declared, argument in zip(
                declaration, _unwrap_arrays(arguments), strict=True
            ):
                self._check_argument(declared, argument)
            device.launches += 1
            with np.errstate(all="ignore"):
                getattr(self, f"_{name}")(grid, *_unwrap_arrays(arguments))

        return launch

    def _check_argument(self, declared, argument):
        expected_dtype = np.int64 if "long long" in declared else self._type
        if "Stored" in declared and self._macros["PARTS"] != "0":
            expected_dtype = np.float16
        assert argument.dtype == (
            np.float64 if "double" in declared else expected_dtype
        )
        assert isinstance(argument, np.ndarray) == ("*" in declared)
        assert argument.flags.c_contiguous

    def _evaluate_profile(self, t):
        names = {
            name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "fmin")
        }
        if self._fast_math:
            names |= {
                "exp": _add_fast_math_error(np.exp),
                "sqrt": _add_fast_math_error(np.sqrt),
            }
        names |= {"T": self._type, "pow": np.power, "t": t.astype(self._type)}
        return eval(self._macros["PROFILE"], names)

    def _finish_products(self, grid, tile, width):
        assert tile.shape == (*grid, width)
        tile[...] = self._evaluate_profile(tile)

    def _finish_relative(self, grid, x_norms, z_norms, tile, width):
        assert tile.shape == (*grid, width) == (len(x_norms), len(z_norms))
        sums = x_norms[:, None] + z_norms
        tile[...] = self._evaluate_profile(np.where(sums > 0, 1 - 2 * tile / sums, 0))

    def _finish_distances(
        self, grid, X, x_norms, Z, z_norms, tile, width, features, threshold
    ):
        assert tile.shape == (*grid, width) == (len(x_norms), len(z_norms))
        n_parts = int(self._macros["PARTS"])
        assert X.shape[1] == features * (n_parts or 1)
        distances = x_norms[:, None] + z_norms - 2 * tile
        i, j = np.nonzero(distances <= threshold * x_norms[:, None])
        differences = X[i].astype(tile.dtype) - Z[j]
        if n_parts:
            differences = (
                differences.reshape(-1, n_parts, features)[:, :2].sum(axis=1) / 256
            )
        distances[i, j] = (differences**2).sum(axis=1)
        tile[...] = self._evaluate_profile(distances)

    def _fill_by_differences(self, grid, X, Z, tile, height, width, features):
        assert (X.shape, Z.shape) == ((height, features), (width, features))
        assert grid == (-(-height // 64) * -(-width // 64),)
        tile[...] = self._evaluate_profile(cdist(X, Z, self._metric))

    def _fused_product(self, grid, X, Z, coef, partial_sums, height, width):
        features, outputs = int(self._macros["FEATURES"]), int(self._macros["OUTPUTS"])
        assert (X.shape, Z.shape) == ((height, features), (width, features))
        assert (grid[0], partial_sums.shape) == (
            -(-height // 512),
            (grid[1], height, outputs),
        )
        partial_sums[...] = 0
        partial_sums[0] = self._evaluate_profile(cdist(X, Z, self._metric)) @ coef


def _add_fast_math_error(function):
    """Wrap ``function`` with an error of up to 2 float32 ULPs, as in fast math."""
    return lambda t: (function(t).view(np.int32) + 2 & ~3).view(np.float32)


def create_modules():
    """Reset the device, and return the fake modules for ``sys.modules``."""
    global device
    device = Device()
    names = ["cupy", "cupy.cublas", "cupyx", "cupyx.scipy.linalg"]
    cupy, cublas, cupyx, linalg = modules = [ModuleType(name) for name in names]
    cupy.linalg = SimpleNamespace(cholesky=cholesky, eigh=eigh, inv=inv)
    for path, keywords in FORWARDED.items():
        parent, _, name = path.rpartition(".")
        function = _wrap_numpy_function(operator.attrgetter(path)(np), keywords)
        setattr(cupy.linalg if parent else cupy, name, function)
    cupy.asarray, cupy.asnumpy, cupy.RawModule = asarray, asnumpy, RawModule
    cupy.get_default_memory_pool = lambda: device
    cupy.get_default_pinned_memory_pool = lambda: SimpleNamespace(
        free_all_blocks=lambda: setattr(device, "pinned_bytes", 0)
    )
    cupy.cuda = SimpleNamespace(
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        Device=device.select,
        cublas=SimpleNamespace(gemmEx=gemmEx),
        device=SimpleNamespace(get_cublas_handle=lambda: 1),
        runtime=SimpleNamespace(
            getDevice=lambda: device.current,
            getDeviceCount=lambda: 2,
            memGetInfo=lambda: (
                device.capacity - device.allocated_bytes - device.cached_bytes,
                None,
            ),
        ),
    )
    for path, value in CONSTANTS.items():
        parent, name = path.split(".")
        setattr(getattr(cupy.cuda, parent), name, value)
    cublas.syrk, cupyx.errstate = syrk, errstate
    linalg.solve_triangular = solve_triangular
    return dict(zip(names, modules, strict=True))

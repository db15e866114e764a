"""Turns the kernel parameters into a kernel."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict

import numpy as np
from sklearn.metrics import pairwise

from .. import kernels
from .._arrays import FLOAT64, HostArray, InputMatrix
from .._external_kernels import (
    CallableKernel,
    PrecomputedKernel,
    is_gaussian_process_kernel,
)
from .._operator import Budget
from .._selection import (
    compute_moments,
    compute_robust_deviations,
    compute_scale_bandwidth,
)
from .._transforms import PiecewiseLinearTransform
from .parameters import Parameters, build_parameter_error, is_among

DISTANCE_KERNELS: dict[str, type[kernels.DistanceKernel]] = {
    "laplace": kernels.Laplace,
    "gaussian": kernels.Gaussian,
    "rbf": kernels.Gaussian,
    "cauchy": kernels.Cauchy,
    "matern32": kernels.Matern32,
    "matern52": kernels.Matern52,
    "inverse_multiquadric": kernels.InverseMultiquadric,
    "laplacian": kernels.Laplacian,
    "linear_spline": kernels.LinearSpline,
    "thin_plate_spline": kernels.ThinPlateSpline,
    "cubic": kernels.Cubic,
    "quintic": kernels.Quintic,
    "multiquadric": kernels.Multiquadric,
}
PARAMETERLESS_KERNELS: dict[str | None, Callable[[], kernels.Kernel]] = {
    "linear": kernels.Linear,
    "cosine": kernels.Cosine,
    "tanimoto": kernels.Tanimoto,
}
CANDIDATES = ("laplace", "matern32", "matern52", "gaussian")  # of kernel="cv"
SPLINE_CANDIDATES = ("thin_plate_spline", "cubic")  # with few features
GAMMA_KERNELS = ("poly", "polynomial", "sigmoid", "chi2")
HOST_KERNELS = ("chi2", "additive_chi2", "precomputed")


class KernelSpec(TypedDict):
    """A fully specified kernel, in plain values that a pickle can hold."""

    kernel: Any
    bandwidth: float | HostArray | None
    metric: dict[str, Any] | None
    gamma: float | None
    degree: float
    coef0: float
    kernel_params: dict[str, Any]


def is_precomputed(kernel: object) -> bool:
    return is_among(kernel, ("precomputed",))


def has_native_formula(kernel: object) -> bool:
    """Return whether every backend can evaluate this kernel itself."""
    if isinstance(kernel, str):
        return kernel not in HOST_KERNELS
    return isinstance(kernel, kernels.FormulaKernel)


def get_min_degree(kernel: object) -> int:
    """Return the degree of the trend that a kernel requires, or -1 for none."""
    return getattr(
        DISTANCE_KERNELS.get(kernel) if isinstance(kernel, str) else kernel,
        "min_degree",
        -1,
    )


def resolve_kernel(
    parameters: Parameters, X: InputMatrix, weights: HostArray, budget: Budget
) -> KernelSpec:
    """Return the kernel with its scale, which for a search starts at "scale"."""
    kernel, gamma = parameters["kernel"], parameters["gamma"]
    bandwidth = None
    if type(kernel) in DISTANCE_KERNELS.values():
        _read_bandwidth(kernel.bandwidth, X.shape[1])
    if is_among(kernel, GAMMA_KERNELS):
        gamma = _resolve_gamma(gamma or "auto", X, weights, budget)
    elif not is_among(kernel, tuple(DISTANCE_KERNELS)):
        gamma = None
    elif gamma is not None:
        gamma = _resolve_gamma(gamma, X, weights, budget)
        bandwidth = 1 / gamma if kernel == "laplacian" else (2 * gamma) ** -0.5
    elif is_among(parameters["bandwidth"], ("scale", "cv", "learn")):
        bandwidth = compute_scale_bandwidth(
            DISTANCE_KERNELS[kernel], compute_robust_deviations(X, weights, budget)
        )
    else:
        bandwidth = _read_bandwidth(parameters["bandwidth"], X.shape[1])
    return KernelSpec(
        # Copies, so that changing a parameter after fit leaves the model as it is.
        kernel=(
            copy.deepcopy(kernel)
            if hasattr(kernel, "set_params")
            else copy.copy(kernel)
            if isinstance(kernel, kernels.Kernel)
            else kernel
        ),
        bandwidth=bandwidth,
        metric=None,
        gamma=gamma,
        degree=float(parameters["degree"]),
        coef0=float(parameters["coef0"]),
        kernel_params=dict(parameters["kernel_params"] or {}),
    )


def build_kernel(spec: KernelSpec, X: InputMatrix = None) -> kernels.Kernel:
    """Return the kernel object. Only "precomputed" needs ``X``."""
    kernel, gamma = spec["kernel"], spec["gamma"] or 1.0
    if isinstance(kernel, kernels.Kernel):
        return kernel
    if spec["metric"]:
        return kernels.build_kernel_with_transform(
            DISTANCE_KERNELS[kernel], PiecewiseLinearTransform.from_dict(spec["metric"])
        )
    if spec["bandwidth"] is not None:
        return DISTANCE_KERNELS[kernel](spec["bandwidth"])
    match kernel if isinstance(kernel, str) else None:
        case "precomputed":
            return PrecomputedKernel(X)
        case name if name in PARAMETERLESS_KERNELS:
            return PARAMETERLESS_KERNELS[name]()
        case "poly" | "polynomial":
            return kernels.Polynomial(gamma, spec["degree"], spec["coef0"])
        case "sigmoid":
            return kernels.Sigmoid(gamma, spec["coef0"])
        case "chi2":
            return CallableKernel(partial(pairwise.chi2_kernel, gamma=gamma), True)
        case "additive_chi2":
            return CallableKernel(pairwise.additive_chi2_kernel, True)
    function = partial(kernel, **spec["kernel_params"])
    if is_gaussian_process_kernel(kernel):
        return CallableKernel(function, True, kernel.diag)
    return CallableKernel(function)


def _resolve_gamma(
    gamma: float | str, X: InputMatrix, weights: HostArray, budget: Budget
) -> float:
    if gamma == "auto":
        return 1 / X.shape[1]
    if gamma == "scale":  # SVC's: the variance of all of X's entries together
        means, deviations, _ = compute_moments(X, weights, budget)
        variance = float((deviations**2).mean() + means.var())
        return 1 / (X.shape[1] * variance) if variance else 1.0
    return float(gamma)


def _read_bandwidth(bandwidth: Any, feature_count: int) -> float | HostArray:
    values = np.asarray(bandwidth)
    if (
        values.dtype.kind in "iuf"
        and values.shape in ((), (feature_count,))
        and (values > 0).all()
    ):
        return values.astype(FLOAT64) if values.ndim else float(values)
    raise build_parameter_error(
        "bandwidth",
        bandwidth,
        f"a positive number, {feature_count} of them (one per feature), 'scale', 'cv' "
        "or 'learn'",
    )

"""Rejects unknown kernels, and parameters that the kernel would ignore."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.metrics import pairwise

from .. import kernels
from .._external_kernels import is_gaussian_process_kernel
from .kernel_choice import (
    DISTANCE_KERNELS,
    GAMMA_KERNELS,
    HOST_KERNELS,
    PARAMETERLESS_KERNELS,
)
from .parameters import Parameters, build_parameter_error, is_among

_NAMES = (
    *DISTANCE_KERNELS,
    *map(str, PARAMETERLESS_KERNELS),
    *GAMMA_KERNELS[:-1],
    *HOST_KERNELS,
    "cv",
)

_SCIKIT_LEARN_NAMES = (*pairwise.kernel_metrics(), "precomputed")

# name: (default, the kernels that use it)
_KERNEL_PARAMETERS: dict[str, tuple[object, tuple[str, ...]]] = {
    "gamma": (None, (*DISTANCE_KERNELS, *GAMMA_KERNELS, "cv")),
    "degree": (3, ("poly", "polynomial")),
    "coef0": (1, ("poly", "polynomial", "sigmoid")),
}


def check_kernel_parameters(parameters: Parameters, follows_kernel_ridge: bool) -> None:
    """Reject unknown kernels, and parameters that the kernel would ignore.

    With ``follows_kernel_ridge``, scikit-learn's own kernel names ignore ``gamma``,
    ``degree`` and ``coef0`` as they do there, so that one grid can search them all.
    """
    kernel = parameters["kernel"]
    if not (is_among(kernel, _NAMES) or callable(kernel)):
        raise build_parameter_error(
            "kernel", kernel, f"a callable or one of {', '.join(_NAMES)}"
        )
    if not isinstance(given := parameters["kernel_params"], Mapping | None):
        raise build_parameter_error("kernel_params", given, "a dict or None")
    if given and isinstance(kernel, str | kernels.Kernel):
        raise ValueError(
            f"kernel={kernel!r} would ignore kernel_params={given}, which is for "
            "callables. Use bandwidth, gamma, degree and coef0."
        )
    is_lenient = follows_kernel_ridge and is_among(kernel, _SCIKIT_LEARN_NAMES)
    for name, (default, kernel_names) in _KERNEL_PARAMETERS.items():
        is_used = is_lenient or is_among(kernel, kernel_names)
        if not (is_used or is_among(parameters[name], (default,))):
            raise ValueError(
                f"kernel={kernel!r} would ignore {name}={parameters[name]!r}. Remove "
                f"{name}, or use one of the kernels {', '.join(kernel_names)}."
            )
    if is_spherical := is_among(parameters["metric"], ("haversine",)):
        _check_spherical_kernel(kernel, parameters["bandwidth"])
    scales = [
        name
        for name, default in (
            ("bandwidth", "scale"),
            ("metric", "haversine" if is_spherical else "euclidean"),
            ("gamma", None),
        )
        if not is_among(parameters[name], (default,))
    ]
    is_tunable = (
        is_gaussian_process_kernel(kernel)
        and scales == ["bandwidth"]
        and is_among(parameters["bandwidth"], ("learn",))
    )
    if (
        scales not in ([], ["gamma"])
        and not is_tunable
        and not is_among(kernel, (*DISTANCE_KERNELS, "cv"))
    ):
        raise ValueError(
            f"kernel={kernel!r} would ignore {scales[0]}={parameters[scales[0]]!r}. "
            f"Remove {scales[0]}, set it on a kernel object, or use one of the kernels "
            f"{', '.join(DISTANCE_KERNELS)}."
        )
    if len(scales) > 1:
        raise ValueError(
            " and ".join(f"{name}={parameters[name]!r}" for name in scales)
            + " each set the kernel's scale. Give only one of them."
        )


def _check_spherical_kernel(kernel: object, bandwidth: Any) -> None:
    family = DISTANCE_KERNELS.get(kernel) if isinstance(kernel, str) else kernel
    if getattr(family, "pairing", None) != "sqeuclidean" and not is_among(
        kernel, ("cv",)
    ):
        raise ValueError(
            'metric="haversine" requires a kernel of the Euclidean distance, such as '
            f'"laplace". Got kernel={kernel!r}.'
        )
    if is_among(bandwidth, ("learn",)) or np.ndim(
        getattr(kernel, "bandwidth", bandwidth)
    ):
        raise ValueError(
            f'metric="haversine" has one bandwidth for all directions. Got bandwidth='
            f'{bandwidth!r}. Pass a number in radians, "scale" or "cv".'
        )

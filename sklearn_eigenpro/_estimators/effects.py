"""A fitted model's additive effects, in terms of the user's columns."""

from typing import Any

import numpy as np

from .._arrays import HostArray

_WEEKDAYS = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])


def describe_effects(
    estimator: Any, output: int
) -> tuple[dict[str, float], dict[str, tuple[HostArray, HostArray]]]:
    """Return the importances, and each feature's values with their effects, by name."""
    if not hasattr(estimator, "metric_"):
        raise ValueError(
            'Effects require a fit with metric="learn". Got '
            f"metric={estimator.metric!r}."
        )
    names = getattr(estimator, "feature_names_in_", None)
    names = (
        [f"x{j}" for j in range(estimator.n_features_in_)]
        if names is None
        else list(names)
    )
    importances = dict(zip(names, estimator.feature_importances_.tolist(), strict=True))
    additive, columns = estimator._state.additive, estimator._state.columns
    if additive is None:
        return importances, {}

    effects = {}
    labels = [*names, *(f"{names[j]}: {part}" for j, part in columns.derived)]
    kinds = [*columns.kinds, *(part for _, part in columns.derived)]
    for j, (label, kind) in enumerate(zip(labels, kinds, strict=True)):
        values, effect = additive.knots[j], additive.get_values(j)[:, output]
        if not columns.code_counts[j]:  # the outer knots lie beyond the data
            values, effect = values[1:-1], effect[1:-1]
        if kind in ("category", "day of the week"):
            levels = columns.levels.get(j, _WEEKDAYS)
            effect = np.interp(np.arange(len(levels)), values, effect)
            values = np.array(
                ["(missing)" if each is None else str(each) for each in levels], str
            )
        elif kind == "date":
            values = (values * 86_400).astype("datetime64[s]")
        effects[label] = values, effect
    return importances, effects

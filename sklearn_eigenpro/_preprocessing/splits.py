"""Decides which samples must be left out together, and splits them accordingly."""

import numpy as np
from scipy import sparse

from .._arrays import HostArray, Index
from .dataset import Dataset, Task

EQUAL_TARGET_TOLERANCE = 1e-6  # of the standard deviation
_COMMON_TARGET_FREQUENCY = 0.05
_REPLICATE_CONFLICT_RATE = 0.3
_JOINED_REPLICATES = 3


def label_leave_out_units(positions: Index, targets: HostArray, task: Task) -> Index:
    """Label each sample, so that copies share a label and replicates do not.

    ``positions`` labels the sets of samples with equal features. A copy repeats a
    measurement, and would leak its target to a model that is scored on it. A
    replicate is a new measurement at the same point.
    """
    set_sizes = np.bincount(positions)
    if len(set_sizes) == len(positions):
        return positions
    # One number per sample, equal where all outputs are.
    centered = targets - targets[0]
    values = (
        centered
        / (abs(centered).max(axis=0) + 1e-300)
        * np.sin(1.0 + np.arange(targets.shape[1]))
    ).sum(axis=1)
    first = np.unique(positions, return_index=True)[1][positions]
    differs = abs(values - values[first]) > EQUAL_TARGET_TOLERANCE * values.std()
    value_labels = np.unique(
        np.where(differs, values, values[first]), return_inverse=True
    )[1]
    pairs, units = np.unique(
        positions * len(positions) + value_labels, return_inverse=True
    )

    # Replicates of a class or a small count can be equal by chance, so equality does
    # not identify copies. Splitting only the sets that disagree would bias the
    # residuals, so sets are split at random, at a rate that follows the disagreement.
    sets_per_value = np.bincount(pairs % len(positions))[value_labels]
    is_discrete = sets_per_value > max(_COMMON_TARGET_FREQUENCY * len(set_sizes), 1)
    is_discrete = (is_discrete | (task != "regression")) & (set_sizes[positions] > 1)
    if not is_discrete.any():
        return units
    conflict_rate = (np.bincount(positions, differs) > 0)[positions[is_discrete]].mean()
    draws = np.random.default_rng(0).random(len(set_sizes))[positions]
    is_split = draws < (conflict_rate / _REPLICATE_CONFLICT_RATE) ** 2
    discrete_units = len(pairs) + np.where(is_split, np.arange(len(positions)), first)
    return np.unique(np.where(is_discrete, discrete_units, units), return_inverse=True)[
        1
    ]


def join_some_replicates(units: Index, positions: Index) -> Index:
    """Relabel a random part of the sets of replicates as single units.

    New samples may lie at a training point or at a new one, so calibration needs
    residuals of both kinds. The more replicates a point has, the likelier a repeat.
    """
    unit_counts = np.bincount(positions[np.unique(units, return_index=True)[1]])
    draws = np.random.default_rng(1).random(len(unit_counts))
    is_joined = (draws < np.minimum(_JOINED_REPLICATES / unit_counts, 0.6))[positions]
    return np.unique(
        np.where(is_joined, len(units) + positions, units), return_inverse=True
    )[1]


def decode_classes(codes: HostArray, task: Task) -> Index:
    """Return each sample's class, or its first label. For regression it is 0."""
    return (
        codes.argmax(axis=1)
        if task == "multiclass"
        else (codes[:, 0] > 0) * int(task != "regression")
    )


def find_scorable(codes: HostArray, units: Index, task: Task) -> HostArray:
    """Return False for samples whose class is absent once their unit is left out.

    One of two classes says nothing without the other, so then all are False.
    """
    if task == "regression" or (task == "multilabel" and codes.shape[1] > 1):
        return np.ones(len(codes), bool)
    classes = decode_classes(codes - codes.min(axis=0), task)
    class_count = classes.max() + 1
    unit_counts = np.bincount(np.unique(units * class_count + classes) % class_count)
    is_scorable = unit_counts[classes] > 1
    return np.asarray(is_scorable & (task == "multiclass" or is_scorable.all()))


def assign_folds(units: Index, fold_count: int, seed: int = 0) -> Index:
    """Return a fold per sample. Each unit lies in one fold, and no fold is empty."""
    units = np.unique(units, return_inverse=True)[1]
    return (np.random.default_rng(seed).permutation(units.max() + 1) % fold_count)[
        units
    ]


def split_validation(
    dataset: Dataset, units: Index, fraction: float, seed: int
) -> tuple[Dataset, Dataset]:
    """Hold out a fraction of the units, given one label per active sample.

    Each class contributes its fraction rounded down, so a rare class stays in training.
    """
    active = dataset.active_indices
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(first))
    classes = decode_classes(dataset.targets[active], dataset.task)
    if dataset.groups is None:
        strata = classes[first[order]]
        by_class = [order[strata == each] for each in np.unique(strata)]
        chosen = np.concatenate(
            [each[: int(fraction * len(each))] for each in by_class]
        )
    else:
        counts = sparse.csr_array((np.ones(len(units)), (units, classes)))
        chosen = order[_choose_groups(counts[order], fraction)]
    if not len(chosen):
        raise ValueError(
            f"validation_fraction={fraction} of {len(order)} distinct samples or "
            "groups leaves none for early stopping, with every class still in "
            "training. Increase it, or pass X_val and y_val."
        )
    held_out = active[np.isin(units, chosen)]
    validation = Dataset(
        dataset.X[held_out],
        dataset.targets[held_out],
        dataset.weights[held_out],
        dataset.task,
    )
    return dataset.exclude_samples(held_out), validation


def _choose_groups(counts: sparse.csr_array, fraction: float) -> Index:
    """Take groups in order up to ``fraction`` of the samples, leaving each class some.

    ``counts`` has the number of samples of each group and class.
    """
    sizes, remaining = counts.sum(axis=1), counts.sum(axis=0)
    target, chosen, total = fraction * sizes.sum(), [], 0
    # If every group is too large, the second pass takes the smallest.
    for order, limit in (
        (range(len(sizes)), 1.5 * target),
        (np.argsort(sizes), np.inf),
    ):
        for group in order:
            entries = slice(*counts.indptr[group : group + 2])
            classes, own = counts.indices[entries], counts.data[entries]
            if total + sizes[group] <= limit and (own < remaining[classes]).all():
                chosen.append(group)
                total += sizes[group]
                remaining[classes] -= own
                if total >= target:
                    break
        if chosen:
            break
    return np.array(chosen, np.intp)

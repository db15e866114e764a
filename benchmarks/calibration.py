"""Coverage and log loss on new samples, over many random problems.

Each problem runs with the defaults, and with the setting that the manual recommends
for its kind. The summary covers the problems with at least 100 training samples.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed
from scipy.special import softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from .measure import print_results

TEST_SIZE = 5000
MIN_SUMMARIZED_SIZE = 100
RECOMMENDED = {
    "table": {"metric": "learn"},
    "embedding": {"bandwidth": "cv", "alpha": "cv"},
    "simulation": {"kernel": "cv", "metric": "learn"},
    "spatial": {"kernel": "cv", "bandwidth": "cv"},
}


@dataclass
class Problem:
    description: dict
    X: np.ndarray
    y: np.ndarray
    fit_arguments: dict
    X_test: np.ndarray
    y_test: np.ndarray


def draw_features(rng, sample_count, feature_count, distribution):
    Z = rng.standard_normal((sample_count, feature_count))
    match distribution:
        case "uniform":
            Z = rng.uniform(-1.7, 1.7, Z.shape)
        case "skewed":
            Z = np.exp(0.8 * Z) - 1.4
        case "clustered":
            Z = (
                0.4 * Z
                + rng.standard_normal((8, feature_count))[
                    rng.integers(8, size=sample_count)
                ]
            )
        case "correlated":
            Z = (
                0.5 * Z
                + Z[:, :3] @ rng.standard_normal((len(Z.T[:3]), feature_count)) / 2
            )
        case "discrete":
            Z[:, ::2] = Z[:, ::2].round().clip(-1, 1)
    return Z


def evaluate_random_function(rng, X, output_count):
    """Return standardized outputs that depend on up to eight features."""
    X_informative = X[:, : rng.integers(1, 9)]
    directions = rng.standard_normal((2, X_informative.shape[1], output_count))
    first, second = X_informative @ directions / X_informative.shape[1] ** 0.5
    values = [
        first,
        np.sin(2 * first) + 0.5 * second,
        first * np.tanh(second) + abs(first),
        (first > 0.3) + 0.5 * np.cos(2 * second),
    ][rng.integers(4)]
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12)


def draw_classes(rng, signal, size):
    """Return labels, and the name of the class distribution."""
    name = rng.choice(["balanced", "rare", "imbalanced"])
    class_count = signal.shape[1]
    frequencies = {
        "balanced": np.ones(class_count),
        "rare": np.r_[np.ones(class_count - 1), max(rng.uniform(0.01, 0.06), 4 / size)],
        "imbalanced": 1 / np.arange(1, class_count + 1) ** 1.2,
    }[name]
    logits = rng.choice([0, 0.5, 1.5, 4, 12], p=[0.08, 0.17, 0.3, 0.3, 0.15]) * signal
    for _ in range(30):
        logits += np.log(
            frequencies / frequencies.sum() / softmax(logits, axis=1).mean(axis=0)
        )
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), name


def draw_targets(rng, X, signal):
    """Return noisy targets, their noise level, and the name of the noise."""
    name = rng.choice(["normal", "skewed", "heavy", "uneven", "relative", "counts"])
    noise_level, noise = (
        np.full(len(X), rng.choice([0.05, 0.3, 1, 3])),
        rng.standard_normal(len(X)),
    )
    match name:
        case "skewed":
            noise = rng.exponential(size=len(X)) - 1
        case "heavy":
            noise = rng.standard_t(3, len(X))
        case "uneven":
            noise_level *= np.exp(np.tanh(X[:, -1]))
        case "relative":
            mean = np.exp(signal.clip(max=4))
            return mean * np.exp(0.3 * noise), 0.3 * mean, name
        case "counts":
            mean = 3 * np.exp(0.7 * signal.clip(max=4))
            return rng.poisson(mean).astype(float), mean**0.5, name
    return signal + noise_level * noise, noise_level, name


def draw_problem(seed, problem_index):
    rng = np.random.default_rng([seed, problem_index])
    kind = rng.choice(list(RECOMMENDED), p=[0.5, 0.34, 0.08, 0.08])
    is_noisy = kind in ("table", "embedding")
    is_classification = is_noisy and rng.random() < 0.55
    size = round(np.exp(rng.uniform(np.log(20), np.log(20_000))))
    feature_count = round(
        np.exp(rng.uniform(0, np.log({"spatial": 3, "simulation": 10}.get(kind, 100))))
    )
    distribution = rng.choice(
        ["normal", "uniform", "skewed", "clustered", "correlated", "discrete"][
            : 5 + is_noisy
        ]
    )
    structure = rng.choice(
        ["none", "copies", "replicates", "groups", "weights"],
        p=[0.4, 0.15, 0.12, 0.18, 0.15],
    )
    if not is_noisy and structure != "copies":
        structure = "none"
    repeat_count = (
        rng.integers(2, 7) if structure in ("copies", "replicates", "groups") else 1
    )
    # The size counts copies once, as they add no information.
    size = min(size * repeat_count, 20_000) if structure == "copies" else size
    total_size, sites = size + TEST_SIZE, np.arange(size) // repeat_count

    X = draw_features(rng, total_size, feature_count, distribution)
    # The test samples are new sites and new groups.
    source_indices = np.r_[sites * repeat_count, np.arange(size, total_size)]
    if structure == "groups":
        X = X[source_indices] + 0.2 * rng.standard_normal(X.shape)
    else:
        X = X[source_indices]
    class_count = min(
        rng.choice([2, 2, 2, 3, 5, 10, 30, 100]), max(size // repeat_count // 8, 2)
    )
    signal = evaluate_random_function(rng, X, class_count if is_classification else 1)
    if structure == "groups":
        signal += 0.6 * rng.standard_normal(signal.shape)[source_indices]
    if is_classification:
        y, targets = draw_classes(rng, signal, size)
        noise_level, targets = np.ones(total_size), f"{class_count} {targets}"
    elif is_noisy:
        y, noise_level, targets = draw_targets(rng, X, signal[:, 0])
    else:
        y, targets = signal[:, 0], "exact"
    y = y[source_indices] if structure == "copies" else y

    train_indices, fit_arguments = np.arange(size), {}
    if structure == "groups":
        fit_arguments["groups"] = sites
    elif structure == "weights" and is_classification:
        # One in five samples of the majority class is kept, with a weight of 5.
        is_majority = y[:size] == np.bincount(y).argmax()
        train_indices = train_indices[~is_majority | (rng.random(size) < 0.2)]
        fit_arguments["sample_weight"] = np.where(is_majority[train_indices], 5.0, 1.0)
    elif structure == "weights":
        weights = (
            noise_level[:size] ** -2
            if np.ptp(noise_level)
            else rng.lognormal(size=size)
        )
        fit_arguments["sample_weight"] = weights / weights.mean()
    test_indices = np.arange(size, total_size)
    if is_classification:
        test_indices = test_indices[np.isin(y[test_indices], y[train_indices])]
    description = {
        "number": problem_index,
        "kind": kind,
        "size": len(train_indices) // (repeat_count if structure == "copies" else 1),
        "features": feature_count,
        "inputs": distribution,
        "structure": structure,
        "targets": targets.replace(" ", "-"),
    }
    return Problem(
        description,
        X[train_indices],
        y[train_indices],
        fit_arguments,
        X[test_indices],
        y[test_indices],
    )


def compute_log_loss(model, problem):
    columns = np.searchsorted(model.classes_, problem.y_test)
    probabilities = model.predict_proba(problem.X_test)[
        np.arange(len(columns)), columns
    ]
    return float(-np.log(probabilities.clip(1e-15)).mean())


def score_classifier(model, problem):
    """Return the log loss of the model, of the class frequencies and of a baseline."""
    X, y, arguments = problem.X, problem.y, problem.fit_arguments
    weights, groups = arguments.get("sample_weight"), arguments.get("groups")
    totals = np.bincount(y, weights)
    scores = {
        "log_loss": compute_log_loss(clone(model).fit(X, y, **arguments), problem),
        "frequency_loss": float(-np.log(totals[problem.y_test] / totals.sum()).mean()),
    }
    splitter = StratifiedKFold(5) if groups is None else StratifiedGroupKFold(5)
    try:
        baseline = CalibratedClassifierCV(model, cv=list(splitter.split(X, y, groups)))
        scores["baseline_loss"] = compute_log_loss(baseline.fit(X, y, weights), problem)
    except ValueError:  # a class is too rare for five folds
        scores["baseline_loss"] = np.nan
    return scores


def score_regressor(model, problem):
    model.fit(problem.X, problem.y, **problem.fit_arguments)
    lower, upper = model.predict_interval(problem.X_test)
    is_covered = (lower <= problem.y_test) & (problem.y_test <= upper)
    return {
        "coverage": float(is_covered.mean()),
        "width": float(np.median(upper - lower) / problem.y_test.std()),
    }


def run_problem(seed, problem_index, setting):
    problem = draw_problem(seed, problem_index)
    kind, is_classification = problem.description["kind"], problem.y.dtype.kind == "i"
    parameters = RECOMMENDED[kind] if setting == "recommended" else {}
    estimator = EigenProClassifier if is_classification else EigenProRegressor
    if kind in ("simulation", "spatial"):
        estimator = KernelInterpolator
    score = score_classifier if is_classification else score_regressor
    with warnings.catch_warnings(action="ignore"):
        scores = score(estimator(**parameters, random_state=problem_index), problem)
    return {"setting": setting} | problem.description | scores


def summarize_results(results, setting):
    results = [
        result
        for result in results
        if result["setting"] == setting and result["size"] >= MIN_SUMMARIZED_SIZE
    ]
    coverages = np.array(
        [result["coverage"] for result in results if "coverage" in result]
    )
    losses, frequency_losses, baseline_losses = np.array(
        [
            (result["log_loss"], result["frequency_loss"], result["baseline_loss"])
            for result in results
            if "log_loss" in result
        ]
    ).T
    print_results(
        setting=setting,
        regressions=len(coverages),
        mean_coverage=coverages.mean(),
        min_coverage=coverages.min(),
        fraction_above_80=np.mean(coverages >= 0.8),
    )
    has_baseline = np.isfinite(baseline_losses)
    print_results(
        setting=setting,
        classifications=len(losses),
        max_over_frequencies=f"{(losses / frequency_losses).max():.4f}",
        with_baseline=int(has_baseline.sum()),
        geometric_mean_over_baseline=float(
            np.exp(np.log(losses / baseline_losses)[has_baseline].mean())
        ),
        mean_loss=losses[has_baseline].mean(),
        mean_baseline_loss=baseline_losses[has_baseline].mean(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="the number of problems")
    parser.add_argument("--settings", nargs="+", default=["default", "recommended"])
    options = parser.parse_args()
    jobs = (
        delayed(run_problem)(options.seed, problem_index, setting)
        for setting in options.settings
        for problem_index in range(options.count)
    )
    results = []
    for result in Parallel(-1, return_as="generator_unordered")(jobs):
        print_results(**result)
        results.append(result)
    for setting in options.settings:
        summarize_results(results, setting)


if __name__ == "__main__":
    main()

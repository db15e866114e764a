"""Probabilities, class weights, error bars and gradients, against baselines."""

import numpy as np
from scipy import linalg
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, make_classification
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, kernels

from . import data
from .measure import (
    make_estimator,
    measure_min_time,
    print_results,
    run_benchmarks,
    time_call,
)


def compare_probabilities(data_directory):
    for name in data.CLASSIFICATION:
        X, y, X_test, y_test = data.load_preprocessed(name, data_directory)
        make_estimator(name).fit(X[:7000], y[:7000]).predict_proba(X_test)  # warms up
        five_fold = CalibratedClassifierCV(make_estimator(name), method="temperature")
        for model in (make_estimator(name), five_fold):
            fit_s = time_call(model.fit, X, y)[0]
            predict_s, y_prob = time_call(model.predict_proba, X_test)
            log_loss = f"{metrics.log_loss(y_test, y_prob):.4f}"
            label = type(model).__name__
            print_results(
                data=name,
                model=label,
                log_loss=log_loss,
                fit_s=fit_s,
                predict_s=predict_s,
            )


def _iter_imbalanced_datasets(data_directory):
    def split_in_half(X, y):
        X, X_test, y, y_test = train_test_split(
            X, y, test_size=0.5, stratify=y, random_state=0
        )
        return X, y, X_test, y_test

    X, y = load_digits(return_X_y=True)
    yield "digits, 8 against the rest", split_in_half(X, y == 8)
    X = np.random.default_rng(0).standard_normal((16_000, 30))
    X[:160, 0] += 8
    yield "1% positives, 8 sigma away", split_in_half(X, np.arange(16_000) < 160)
    for name in ("adult", "magic"):
        yield name, data.load_preprocessed(name, data_directory, 8000)
    X, y, X_test, y_test = data.load_preprocessed("letter", data_directory, 8000)
    positive_class = np.unique(y)[7]
    yield (
        "letter, H against the rest",
        (X, y == positive_class, X_test, y_test == positive_class),
    )
    X, y, X_test, y_test = data.load_preprocessed("mnist", data_directory, 8000)
    train_mask = (y != 8) | (np.cumsum(y == 8) <= 20)
    test_mask = (y_test != 8) | (np.cumsum(y_test == 8) <= 100)
    yield (
        "MNIST with twenty 8s",
        (X[train_mask], y[train_mask], X_test[test_mask], y_test[test_mask]),
    )
    overlapping = make_classification(
        16_000, n_informative=8, weights=[0.95], class_sep=0.8, random_state=0
    )
    yield "5% positives, overlapping", split_in_half(*overlapping)


def compare_class_weights(data_directory):
    for name, (X, y, X_test, y_test) in _iter_imbalanced_datasets(data_directory):
        for estimator_class in (EigenProClassifier, SVC):
            y_pred = (
                estimator_class(class_weight="balanced", random_state=0)
                .fit(X, y)
                .predict(X_test)
            )
            rarest_class = np.unique(y)[[np.unique(y, return_counts=True)[1].argmin()]]
            precision, recall, f1, _ = metrics.precision_recall_fscore_support(
                y_test, y_pred, labels=rarest_class, average="macro", zero_division=0
            )
            print_results(
                data=name,
                model=estimator_class.__name__,
                precision=precision,
                recall=recall,
                f1=f1,
                macro_f1=metrics.f1_score(y_test, y_pred, average="macro"),
                balanced_accuracy=metrics.balanced_accuracy_score(y_test, y_pred),
            )


def _compute_exact_std(model, kernel, X_new):
    """Use a dense Cholesky factorization. All sample weights must be 1."""
    X = model.X_fit_
    matrix = np.vstack([kernel(X[i : i + 1000], X) for i in range(0, len(X), 1000)])
    matrix.flat[:: len(X) + 1] += model.alpha_
    signal_variance = model.dual_coef_ @ matrix @ model.dual_coef_ / len(X)
    with threadpool_limits(1):  # some builds of OpenBLAS crash with more threads
        upper = linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)
    whitened = linalg.solve_triangular(upper, kernel(X, X_new), "T", check_finite=False)
    return np.sqrt(signal_variance * (1 - (whitened**2).sum(axis=0)))


def compare_standard_deviations(data_directory):
    kernel_classes = (
        kernels.Laplace,
        kernels.Matern32,
        kernels.Matern52,
        kernels.Gaussian,
    )
    for name in ("kin40k", "california_housing", "jacksboro_dem"):
        X, y, X_test, _ = data.load_preprocessed(name, data_directory, 15_000, float)
        unique_indices = np.unique(X, axis=0, return_index=True)[1]
        for kernel_class in kernel_classes:
            model = EigenProRegressor(
                kernel_class.__name__.lower(), tol=1e-6, random_state=0
            )
            std = model.fit(X[unique_indices], y[unique_indices]).predict(
                X_test[:500], True
            )[1]
            ratios = std / _compute_exact_std(
                model, kernel_class(model.bandwidth_), X_test[:500]
            )
            min_ratio, median_ratio, max_ratio = (
                f"{x:.4f}" for x in np.quantile(ratios, [0, 0.5, 1])
            )
            print_results(
                data=name,
                kernel=model.kernel,
                min_ratio=min_ratio,
                median_ratio=median_ratio,
                max_ratio=max_ratio,
            )


def measure_interval_coverage(data_directory):
    for name in data.REGRESSION:
        X, y, X_test, y_test = data.load_preprocessed(name, data_directory)
        model = make_estimator(name).fit(X[:7000], y[:7000])
        model.predict(X_test[:9], True)  # warms up
        fit_s = time_call(model.fit, X, y)[0]
        std_s = [time_call(model.predict, X_test[:1000], True)[0] for _ in range(2)]
        lower, upper = model.predict_interval(X_test)
        print_results(
            data=name,
            coverage=float(np.mean((lower <= y_test) & (y_test <= upper))),
            width=float(np.mean(upper - lower)),
            fit_s=fit_s,
            first_std_of_1000_s=std_s[0],
            later_s=std_s[1],
        )


def compare_interval_time(_data_directory):
    """Print the time ratio of ``predict_interval`` to ``predict``, once calibrated."""
    for n_features in (2, 8, 30, 300):
        X, y = data.make_synthetic_data(14_000, n_features, dtype=float)
        model = EigenProRegressor(random_state=0).fit(X[:10_000], y[:10_000])
        first_s = time_call(model.predict_interval, X[10_000:])[0]
        later_s, predict_s = (
            measure_min_time(method, X[10_000:])
            for method in (model.predict_interval, model.predict)
        )
        print_results(
            n_features=n_features, first_s=first_s, over_predict=later_s / predict_s
        )


def time_gradients(_data_directory):
    for n_features in (2, 8, 30, 300):
        X, y = data.make_synthetic_data(10_000, n_features, dtype=float)
        for kernel in ("laplace", "gaussian", "matern52", "laplacian", "poly"):
            model = EigenProRegressor(kernel, alpha=1, tol=0.1, random_state=0).fit(
                X, y
            )
            ratios = {
                f"over_predict_at_{n_samples}": measure_min_time(
                    model.predict_gradient, X[:n_samples], min_duration=0.2
                )
                / measure_min_time(model.predict, X[:n_samples], min_duration=0.2)
                for n_samples in (1, 200, 5000)
            }
            print_results(n_features=n_features, kernel=kernel, **ratios)


PARTS = {
    "probabilities": compare_probabilities,
    "class_weight": compare_class_weights,
    "standard_deviations": compare_standard_deviations,
    "intervals": measure_interval_coverage,
    "compare_interval_time": compare_interval_time,
    "gradients": time_gradients,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)

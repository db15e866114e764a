"""``GridSearchCV`` over the bandwidth, against ``KernelRidge`` and ``SVC``."""

from functools import partial

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from . import data
from .measure import make_estimator, print_results, run_benchmarks, time_call

SIZES = (2000, 5000, 10_000, 20_000)


def compare_searches(name, peer, data_directory):
    """Search two Gaussian bandwidths in three folds, without a refit."""
    for size in SIZES:
        X, y = data.load_preprocessed(name, data_directory, size, dtype=float)[:2]
        grid = {"gamma": np.array([0.5, 2]) / (X.shape[1] * X.var())}
        model = make_estimator(name, kernel="rbf", alpha=0.1)
        results = {}
        for label, each in (("own", model), ("peer", peer)):
            each.fit(X[:500], y[:500])
            seconds, search = time_call(
                GridSearchCV(each, grid, cv=3, refit=False).fit, X, y
            )
            results |= {f"{label}_s": seconds, f"{label}_score": search.best_score_}
        print_results(
            data=name,
            peer=type(peer).__name__,
            samples=len(X),
            **results,
            speedup=results["peer_s"] / results["own_s"],
        )


PARTS = {
    "kernel_ridge": partial(compare_searches, "kin40k", KernelRidge(0.1, kernel="rbf")),
    "svc": partial(compare_searches, "adult", SVC(C=5)),
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)

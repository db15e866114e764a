"""
Choosing the bandwidth in a pipeline
====================================

The estimators work in ``Pipeline`` and ``GridSearchCV`` like any other. The Gaussian
kernel has a narrow range of good bandwidths, while the Laplace kernel only needs one
that is not too small. ``bandwidth="cv"`` selects a good one without a grid search.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_eigenpro import EigenProRegressor

X, y = make_friedman1(1500, noise=0.5, random_state=0)
bandwidths = np.geomspace(0.5, 100, 12)

_, ax = plt.subplots(layout="constrained")
for kernel in ("gaussian", "laplace"):
    model = EigenProRegressor(kernel, alpha=1e-3, bandwidth="cv", random_state=0)
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)])
    search = GridSearchCV(
        pipeline, {"model__bandwidth": bandwidths}, scoring="neg_mean_squared_error"
    ).fit(X, y)
    losses = -search.cv_results_["mean_test_score"]
    (line,) = ax.loglog(bandwidths, losses, "o-", label=f"{kernel}, grid search")
    selected = pipeline.fit(X, y)[-1].bandwidth_
    ax.axvline(selected, color=line.get_color(), linestyle=":", label=f'{kernel}, "cv"')
ax.set(xlabel="Bandwidth", ylabel="Cross-validated MSE")
_ = ax.legend()

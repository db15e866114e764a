"""
Learning the metric
===================

With a single bandwidth, every uninformative feature adds noise to the distances.
``metric="learn"`` learns a weight for each feature, and ``feature_importances_`` shows
the result. Here only the first five of thirty features are informative.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split

from sklearn_eigenpro import EigenProRegressor

X, y = make_friedman1(6000, n_features=30, noise=0.5, random_state=0)
X_train, X_test, y_train, y_test = train_test_split(
    X, y, train_size=3000, random_state=0
)

learned_model = EigenProRegressor(metric="learn", random_state=0)
models = {
    "Single bandwidth": EigenProRegressor(),
    "Boosted trees": HistGradientBoostingRegressor(random_state=0),
    "Learned metric": learned_model,
}
losses = [
    mean_squared_error(y_test, model.fit(X_train, y_train).predict(X_test))
    for model in models.values()
]

_, (importance_ax, loss_ax) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
importance_ax.bar(range(1, 31), learned_model.feature_importances_)
importance_ax.set(xlabel="Feature", ylabel="Importance")
loss_ax.bar_label(loss_ax.bar(list(models), losses), fmt="%.2f")
loss_ax.axhline(0.5**2, color="black", linestyle="--", label="Noise variance")
loss_ax.set(ylabel="Test MSE", ylim=(0, 1.1 * max(losses)))
_ = loss_ax.legend()

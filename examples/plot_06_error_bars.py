"""
Error bars
==========

The noise in these data grows from left to right and is skewed upward, and there is a
gap with no samples. ``predict_interval`` covers a new observation, so it follows the
noise. ``return_std`` measures the uncertainty of the function alone, so it grows in
the gap.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_eigenpro import EigenProRegressor

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 3000)
x = x[(x < 4) | (x > 5.5)]
y = np.sin(1.5 * x) + (0.05 + 0.06 * x) * (rng.exponential(size=len(x)) - 1)
model = EigenProRegressor("matern52", bandwidth=1.5).fit(x[:1200, None], y[:1200])

lower, upper = model.predict_interval(x[1200:, None], coverage=0.9)
coverage = np.mean((lower <= y[1200:]) & (y[1200:] <= upper))

grid = np.linspace(0, 10, 400)
mean, std = model.predict(grid[:, None], return_std=True)
lower, upper = model.predict_interval(grid[:, None], coverage=0.9)

_, ax = plt.subplots(figsize=(8, 4), layout="constrained")
ax.plot(x[:1200], y[:1200], ".", color="0.4", markersize=2, label="Training samples")
ax.fill_between(grid, lower, upper, alpha=0.25, label="90% prediction interval")
ax.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.4, label="Mean ± 2 std")
ax.plot(grid, mean, "k", linewidth=1, label="Mean")
ax.set(
    xlabel="x", ylabel="y", title=f"The intervals cover {coverage:.0%} of new samples"
)
ax.legend(loc="upper left")
plt.show()

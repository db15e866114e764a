"""
Bayesian optimization
=====================

Each step evaluates an expensive function where the expected improvement over the best
value so far is largest. With ``warm_start`` and a fixed bandwidth, each fit only
extends the last one's factorization. The function is Branin's, which has three minima
of 0.398.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

from sklearn_eigenpro import KernelInterpolator


def evaluate_branin(X):
    u, v = 15 * X.T - [[5], [0]]
    valley = v - 5.1 / (4 * np.pi**2) * u**2 + 5 / np.pi * u - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(u) + 10


rng = np.random.default_rng(0)
X = rng.random((5, 2))
y = evaluate_branin(X)
model = KernelInterpolator("matern52", bandwidth=0.5, warm_start=True)
for _ in range(35):
    candidates = rng.random((5000, 2))
    mean, std = model.fit(X, y).predict(candidates, return_std=True)
    score = (y.min() - mean) / std
    best = candidates[[np.argmax(std * (score * norm.cdf(score) + norm.pdf(score)))]]
    X, y = np.vstack([X, best]), np.append(y, evaluate_branin(best))
print(f"The lowest of {len(y)} values is {y.min():.3f}.")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
grid = np.mgrid[0:1:100j, 0:1:100j]
values = evaluate_branin(grid.reshape(2, -1).T).reshape(100, 100)
left.contour(*grid, np.log(values), levels=10, colors="lightgray", zorder=0)
figure.colorbar(left.scatter(*X.T, c=np.arange(1, len(X) + 1)), label="Evaluation")
left.set(title="Evaluated points", xlabel="x₀", ylabel="x₁")
random_values = evaluate_branin(rng.random((200 * len(y), 2))).reshape(200, -1)
steps = np.arange(1, len(y) + 1)
right.semilogy(steps, np.minimum.accumulate(y), label="Expected improvement")
right.semilogy(
    steps,
    np.median(np.minimum.accumulate(random_values, axis=1), axis=0),
    label="Random search, median",
)
right.set(title="Lowest value so far", xlabel="Evaluations")
_ = right.legend()

"""
Momentum methods
================

The condition number of a kernel matrix is too large to be useful, so the momentum
methods are given a far smaller value. They still converge. The remaining error soon
lies along eigenvectors with small eigenvalues, where Chebyshev iteration is fastest,
followed by second-order Richardson, Nesterov and gradient descent. The EigenPro
preconditioner accelerates all four.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.plot import HistoryDisplay

X, y = load_digits(return_X_y=True)
solvers = {
    "eigenpro": "Gradient descent",
    "nesterov": "Nesterov",
    "richardson": "Richardson",
    "chebyshev": "Chebyshev",
}

_, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for ax, rank in zip(axes, (0, 40), strict=True):
    for solver, name in solvers.items():
        model = EigenProClassifier(
            "gaussian",
            alpha=0,
            solver=solver,
            batch_size=len(X),
            n_components=rank,
            condition_number=60,
            tol=0,
            max_iter=80,
            random_state=0,
        )
        HistoryDisplay.from_estimator(model.fit(X, y), name=name, ax=ax)
    ax.set_title("With the preconditioner" if rank else "Without the preconditioner")

"""
Calibrated probabilities
========================

Of the samples with a predicted probability of 70%, about 70% should be positive. In a
calibration curve (reliability diagram), a well calibrated classifier thus follows the
diagonal. ``predict_proba`` does, whereas ``decision_function`` rescaled from [-1, 1] to
[0, 1] does not.
"""

import matplotlib.pyplot as plt
from sklearn.calibration import CalibrationDisplay
from sklearn.datasets import make_classification
from sklearn.metrics import brier_score_loss

from sklearn_eigenpro import EigenProClassifier

X, y = make_classification(
    25_000, n_informative=12, n_clusters_per_class=4, flip_y=0, random_state=0
)
X_test, y_test = X[5000:], y[5000:]
model = EigenProClassifier(random_state=0).fit(X[:5000], y[:5000])

estimates = {
    "predict_proba": model.predict_proba(X_test)[:, 1],
    "Rescaled scores": (model.decision_function(X_test).clip(-1, 1) + 1) / 2,
}
_, ax = plt.subplots(figsize=(6, 5), layout="constrained")
for name, y_prob in estimates.items():
    label = f"{name}, Brier score {brier_score_loss(y_test, y_prob):.3f}"
    CalibrationDisplay.from_predictions(
        y_test, y_prob, n_bins=10, strategy="uniform", name=label, ax=ax
    )
_ = ax.set(xlabel="Predicted probability", ylabel="Fraction of positives")

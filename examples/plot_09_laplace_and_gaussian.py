"""
Laplace and Gaussian kernels
============================

Fig. 5 and Tables 1 and 2 of Belkin, Ma and Mandal (2018), on scikit-learn's digits.
The non-smooth Laplace kernel fits even random labels in a few epochs, and the smooth
Gaussian kernel needs many times more. Under label noise, both interpolants stay much
closer to the error caused by the noise alone than the 1-nearest-neighbor classifier
does, although it interpolates too.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.datasets import add_label_noise, bayes_risk

X, y_clean = load_digits(return_X_y=True)
train, test = np.split(np.random.default_rng(0).permutation(len(X)), [1100])
models = {
    name: EigenProClassifier(
        name, bandwidth=bandwidth, alpha=0, fit_intercept=False, random_state=0
    )
    for name, bandwidth in (("laplace", 40), ("gaussian", 20))
}
_, (epochs_ax, errors_ax) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")

noise_levels = np.array([0, 0.01, 0.03, 0.05, 0.1])
for name, model in {**models, "nearest neighbor": KNeighborsClassifier(1)}.items():
    errors = []
    for noise in noise_levels:
        y = add_label_noise(y_clean, noise, random_state=0)
        errors.append(1 - model.fit(X[train], y[train]).score(X[test], y[test]))
    errors_ax.plot(100 * noise_levels, 100 * np.array(errors), "o-", label=name)
errors_ax.plot(
    100 * noise_levels,
    [100 * bayes_risk(noise, 10) for noise in noise_levels],
    "k:",
    label="noise alone",
)
errors_ax.set(xlabel="Label noise (%)", ylabel="Test error (%)")
errors_ax.legend()

label_sets = [y_clean, add_label_noise(y_clean, 1, random_state=0)]
for offset, (name, model) in zip((-0.2, 0.2), models.items(), strict=True):
    model.set_params(stop_at_zero_error=True, max_iter=1000)
    epochs = [model.fit(X, y).n_iter_ for y in label_sets]
    epochs_ax.bar_label(epochs_ax.bar(np.arange(2) + offset, epochs, 0.4, label=name))
epochs_ax.set_xticks([0, 1], ["True labels", "Random labels"])
epochs_ax.set_ylabel("Epochs to zero training error")
_ = epochs_ax.legend()

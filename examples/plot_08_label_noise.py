"""
RKHS norm and test error under label noise
==========================================

Figs. 2 to 4 of Belkin, Ma and Mandal (2018). An *overfitted* classifier stops at zero
training error, and an *interpolated* one fits its labels exactly. With noisy labels
the RKHS norm of both grows quickly with the number of samples, so generalization bounds
based on the norm are vacuous. The test error nevertheless stays within several
percentage points of the Bayes risk.
"""

import matplotlib.pyplot as plt

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.datasets import (
    add_label_noise,
    bayes_risk,
    make_two_gaussians,
    two_gaussians_risk,
)

train_sizes = [250, 500, 1000, 2000]
common_parameters = {
    "kernel": "gaussian",
    "bandwidth": 4,
    "alpha": 0,
    "fit_intercept": False,
}
models = {
    "-": EigenProClassifier(**common_parameters),
    "--": EigenProClassifier(
        **common_parameters, stop_at_zero_error=True, random_state=0
    ),
}

figure, axes = plt.subplots(2, 2, figsize=(9, 6.5), sharex=True, layout="constrained")
for (errors_ax, norms_ax), separation in zip(axes, (10, 2), strict=True):
    X, y_clean = make_two_gaussians(12_000, separation=separation, random_state=0)
    for color, noise in zip(("C0", "C1", "C2"), (0, 0.01, 0.1), strict=True):
        y = add_label_noise(y_clean, noise, random_state=1)
        for style, model in models.items():
            errors, norms = [], []
            for n_samples in train_sizes:
                errors.append(
                    100
                    * (
                        1
                        - model.fit(X[:n_samples], y[:n_samples]).score(
                            X[2000:], y[2000:]
                        )
                    )
                )
                norms.append(model.rkhs_norm_)
            errors_ax.plot(train_sizes, errors, color + style)
            norms_ax.loglog(train_sizes, norms, color + style)
        risk = bayes_risk(noise, clean_risk=two_gaussians_risk(separation))
        errors_ax.axhline(100 * risk, color=color, linestyle=":")
    title = "Separable classes" if separation == 10 else "Overlapping classes"
    errors_ax.set(title=title, ylabel="Test error (%)")
    norms_ax.set(title=title, ylabel="RKHS norm")
for ax in axes[1]:
    ax.set_xlabel("Training samples")
    ax.set_xticks(train_sizes, train_sizes)
    ax.set_xticks([], minor=True)
legend_styles = {"No noise": "C0", "1% noise": "C1", "10% noise": "C2"}
legend_styles |= {"Interpolated": "k-", "Overfitted": "k--", "Bayes risk": "k:"}
handles = [
    axes[0, 0].plot([], [], style, label=label)[0]
    for label, style in legend_styles.items()
]
_ = figure.legend(handles=handles, loc="outside upper center", ncols=6)

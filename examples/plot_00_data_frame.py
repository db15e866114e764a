"""
From a raw data frame to effects and intervals
==============================================

``metric="learn"`` takes a data frame as it is. This one has simulated house sales, with
text, a date, a boolean, missing values and an identifier that says nothing.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.plot import EffectsDisplay

rng, n = np.random.default_rng(0), 2000
district_factors = {"Center": 1.4, "Harbor": 1.15, "Hills": 1.0, "Outskirts": 0.75}
days = rng.integers(1200, size=n)
sales = pd.DataFrame(
    {
        "area": rng.lognormal(4.5, 0.35, n),
        "district": rng.choice(list(district_factors), n),
        "age": rng.uniform(0, 100, n),
        "sold": pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D"),
        "has_garden": rng.random(n) < 0.4,
        "listing": [f"L{i:05}" for i in range(n)],
    }
)
price = (
    3 * sales["area"] * sales["district"].map(district_factors)
    + 0.03 * (sales["age"] - 60) ** 2
    + 0.06 * days
    + 25 * sales["has_garden"]
) * rng.lognormal(0, 0.06, n)
sales.loc[::10, "age"] = np.nan

model = EigenProRegressor(metric="learn", random_state=0)
model.fit(sales[:1500], price[:1500])
print(f"R² on new sales: {model.score(sales[1500:], price[1500:]):.2f}")

# %%
# The first panel ranks the columns. The others show each one's additive effect on the
# price. The kernel adds the interaction between area and district.

_ = EffectsDisplay.from_estimator(model)

# %%
# The noise grows with the price, and so do the prediction intervals.

predicted, observed = model.predict(sales[1500:]), price[1500:].to_numpy()
lower, upper = model.predict_interval(sales[1500:], coverage=0.9)
coverage = np.mean((lower <= observed) & (observed <= upper))

_, ax = plt.subplots(layout="constrained")
ax.vlines(predicted, lower - predicted, upper - predicted, alpha=0.3, label="Interval")
ax.plot(predicted, observed - predicted, "k.", markersize=3, label="Sale")
ax.set(xlabel="Predicted price", ylabel="Price less prediction")
ax.set_title(f"90% intervals cover {coverage:.0%} of new sales")
_ = ax.legend()

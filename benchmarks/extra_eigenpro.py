"""Times scikit-learn-extra's EigenPro. It runs in that package's own environment."""

import json
import sys
import time

import numpy as np
from sklearn_extra.kernel_methods import EigenProRegressor

dataset, parameters = np.load(sys.argv[1]), json.loads(sys.argv[2])
X, y = dataset["X"], dataset["y"]
model = EigenProRegressor(kernel="rbf", random_state=0, **parameters)
start = time.perf_counter()
model.fit(X, y)
print(time.perf_counter() - start)
np.save(sys.argv[3], model.predict(dataset["X_test"]))

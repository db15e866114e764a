"""Fixtures for the uncertainty tests."""

import pytest

from sklearn_eigenpro._uncertainty import estimator_pool, leave_one_out


@pytest.fixture
def local_approximation(monkeypatch):
    """Lower the size limits of the exact posterior to force the local approximation."""
    monkeypatch.setattr(estimator_pool, "_MAX_EXACT_SIZE", 0)
    monkeypatch.setattr(leave_one_out, "_MAX_EXACT_SIZE_FOR_CLASSES", 500)

"""Rows that splines fit far better than a line, and the noise that no model can beat."""

import numpy as np
import pandas as pd
import pytest

from madr_stream.automatic import likelihood

NOISE = 0.3
SPLINE = {"kernel": "spline", "interactions": 1}
AUTO = {"kernel": "auto", "interactions": 1, "n_components": 20}


@pytest.fixture(autouse=True)
def rough_metrics(monkeypatch):
    """A kernel's metric takes most of the time of a small comparison of kinds."""
    monkeypatch.setattr(likelihood, "STEPS", 4)
    monkeypatch.setattr(likelihood, "MIXING_STEPS", 4)


def bent(n, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (n, 3))
    return X, 3 * np.abs(X[:, 0]) + 2 * np.sin(5 * X[:, 1]) + X[:, 2] + NOISE * random.normal(size=n)


def visits(n, seed=0, days=range(40), shops=range(6)):
    """A table. Each day and each shop has an effect of its own."""
    X, y = bent(n, seed)
    random = np.random.default_rng(seed + 1000)
    day, shop = random.choice(days, n), random.choice(shops, n)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    frame["shop"] = [f"shop {k}" for k in shop]
    return frame, y + 2 * np.sin(day**2) + 2 * np.cos(shop**2)


def error(model, X, y):
    """The RMSE, as a multiple of the noise."""
    return float(np.sqrt(np.mean((model.predict(X) - y) ** 2))) / NOISE

"""A small made-up table with every kind of column, and its features worked out in pandas."""

import numpy as np
import pandas as pd

from madr_stream import MADRRegressor, open_dataset

from .data_helpers import read_all

CITIES = ["Oslo", "NA", 'The "Hague", NL', "São Paulo", *(f"town {k}" for k in range(40))]


def shops(n=600, seed=0):
    random = np.random.default_rng(seed)
    city = random.integers(len(CITIES), size=n) * (random.random(n) < 0.7)
    opened = pd.Timestamp("2024-02-20", tz="America/New_York") + pd.to_timedelta(
        random.integers(900, size=n), "h"
    )
    frame = pd.DataFrame(
        {
            "id": [f"row-{seed}-{k}" for k in range(n)],
            "area": random.normal(50, 9, n).round(2),
            "staff": random.integers(1, 9, n),
            "city": np.array(CITIES, object)[city],
            "region": np.array(["north", "south"], object)[city % 2],
            "opened": opened,
            "open": random.random(n) < 0.5,
        }
    )
    effects = 0.2 * frame.area + frame.staff + 3 * np.cos(city) + 4 * (opened.day_of_week > 4) + frame.open
    frame["sales"] = effects + random.normal(0, 0.3, n)
    frame.loc[random.random(n) < 0.1, "area"] = np.nan
    frame.loc[random.random(n) < 0.05, "city"] = None
    frame.loc[random.random(n) < 0.05, "opened"] = pd.NaT
    return frame


def features(source, **options):
    """What a table is encoded as, in a frame."""
    with open_dataset(source, **options) as data:
        return pd.DataFrame(read_all(data)[0], columns=data.schema.feature_names)


def fitted(source, parameters=None, **options):
    with open_dataset(source, target="sales", **options) as data:
        return MADRRegressor(**parameters or {}).fit(data)

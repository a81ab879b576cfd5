"""Certified out-of-core training of nu-MADR support vector regression."""

from .data import open_dataset
from .errors import ConvergenceWarning, DataError, NotFittedError
from .estimators import PINSVR, TPISVR, MADRRegressor, MADRRegressorCV, TwinSVR, load_model

__all__ = [
    "PINSVR",
    "TPISVR",
    "ConvergenceWarning",
    "DataError",
    "MADRRegressor",
    "MADRRegressorCV",
    "NotFittedError",
    "TwinSVR",
    "load_model",
    "open_dataset",
]

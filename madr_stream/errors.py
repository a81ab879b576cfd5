"""The errors and warnings that the package raises on purpose."""

_EXTRAS = {
    "tables": "pyarrow",
    "filters": "hdf5plugin numcodecs",
    "zarr": "zarr",
    "remote": "fsspec aiohttp s3fs",
    "plot": "matplotlib",
    "cluster": "'dask[array,distributed]'",
}


def extra(name: str) -> str:
    """An optional part, with a command that installs it wherever this package came from."""
    return f"the {name} extra: pip install {_EXTRAS[name]}"


class DataError(ValueError):
    """Bad data. The message names the place, the cause and, where there is one, the remedy."""


class TooLittleToLearn(DataError):
    """A table that does not show how its columns are to be encoded."""


class ParameterError(ValueError):
    """A bad setting."""


class BudgetError(ValueError):
    """A job that cannot fit `memory`. The message gives the figure that it needs."""


class NotFittedError(ValueError, AttributeError):
    """A model that is used before it is fitted."""


class ConvergenceWarning(UserWarning):
    """A fit that stopped short of `tol`."""


class WildValueWarning(UserWarning):
    """Rows were skipped for a value that lies far from all the rest of its column."""


class UnfamiliarDataWarning(UserWarning):
    """Rows to predict have far more gaps or new levels than the training rows had."""

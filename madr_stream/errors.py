"""The errors and warnings that the package raises on purpose."""


class DataError(ValueError):
    """Bad data. The message names the place, the cause and, where there is one, the remedy."""


class ParameterError(ValueError):
    """A bad setting."""


class BudgetError(ValueError):
    """A job that cannot fit `memory`. The message gives the figure that it needs."""


class NotFittedError(ValueError, AttributeError):
    """A model that is used before it is fitted."""


class ConvergenceWarning(UserWarning):
    """A fit that stopped short of `tol`."""

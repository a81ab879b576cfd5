"""What scikit-learn asks of an estimator, given without importing it until it asks."""

import sys
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

from ..errors import NotFittedError, ParameterError


@dataclass(eq=False, repr=False)
class Regressor:
    """The parameters are the dataclass fields of a subclass."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - self.get_params().keys():
            raise ParameterError(f"{type(self).__name__} has no parameter {', '.join(sorted(unknown))}")
        vars(self).update(parameters)
        return self

    def __repr__(self) -> str:
        values = {each.name: (repr(getattr(self, each.name)), repr(each.default)) for each in fields(self)}
        changed = [f"{name}={value}" for name, (value, default) in values.items() if value != default]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, RegressorTags, Tags, TargetTags

        return Tags(
            estimator_type="regressor",
            target_tags=TargetTags(required=True),
            regressor_tags=RegressorTags(),
            input_tags=InputTags(sparse=True),
        )


def not_fitted(message: str) -> NotFittedError:
    """Our error, which is scikit-learn's as well if the caller uses that."""
    return (_shared_error() if "sklearn" in sys.modules else NotFittedError)(message)


@cache
def _shared_error() -> type[NotFittedError]:
    from sklearn import exceptions

    members = {"__module__": NotFittedError.__module__, "__reduce__": lambda error: (not_fitted, error.args)}
    return type("NotFittedError", (NotFittedError, exceptions.NotFittedError), members)

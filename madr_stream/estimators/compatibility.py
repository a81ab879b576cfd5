"""What scikit-learn asks of an estimator, given without importing it until it asks."""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Self

import numpy as np

from ..data import Schema
from ..data.chunk import Array
from ..errors import NotFittedError, ParameterError

_ROUTED_METHODS = ("fit", "partial_fit", "predict", "score")


def _request_setter(method: str) -> Callable[..., Any]:
    def set_request(self: "Regressor", **requests: bool | str | None) -> "Regressor":
        """Say which of the method's arguments scikit-learn passes on, when metadata routing is on.

        Parameters
        ----------
        **requests : bool, str or None
            For an argument such as `sample_weight`: True to pass it, False not to, None to make it an
            error, or the name under which the caller gives it.

        Returns
        -------
        self
        """
        from sklearn import get_config
        from sklearn.utils.metadata_routing import UNCHANGED

        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(f"set_{method}_request needs sklearn.set_config(enable_metadata_routing=True)")
        known = self._metadata_of(method)
        if unknown := requests.keys() - known:
            raise TypeError(f"{method} takes no {', '.join(sorted(unknown))}; it takes {', '.join(known)}")
        request = vars(self)["_metadata_request"] = self.get_metadata_routing()
        for name, alias in requests.items():
            if alias is not UNCHANGED:
                getattr(request, method).add_request(param=name, alias=alias)
        return self

    return set_request


@dataclass(eq=False, repr=False)
class Regressor:
    """The parameters are the dataclass fields of a subclass."""

    _TAKES_MANY_TARGETS = False

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters.

        Parameters
        ----------
        deep : bool, default True
            Has no effect, since no parameter is an estimator.

        Returns
        -------
        dict
            Each parameter's value, by name.
        """
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. Their values are checked by the next fit.

        Parameters
        ----------
        **parameters
            New values, by name.

        Returns
        -------
        self
        """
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

        takes_many = self._TAKES_MANY_TARGETS and vars(self).get("kernel") not in ("spline", "auto")
        return Tags(
            estimator_type="regressor",
            target_tags=TargetTags(required=True, multi_output=takes_many),
            regressor_tags=RegressorTags(),
            input_tags=InputTags(sparse=True),
        )

    def get_metadata_routing(self) -> Any:
        """Which arguments scikit-learn's pipelines and searches pass on, when metadata routing is on.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest
        """
        from sklearn.utils.metadata_routing import MetadataRequest

        if "_metadata_request" in vars(self):  # `clone` copies the attribute of this name
            return copy.deepcopy(vars(self)["_metadata_request"])
        request = MetadataRequest(owner=type(self).__name__)
        for method in _ROUTED_METHODS:
            for name in self._metadata_of(method):
                getattr(request, method).add_request(param=name, alias=None)
        return request

    set_fit_request = _request_setter("fit")
    set_partial_fit_request = _request_setter("partial_fit")
    set_predict_request = _request_setter("predict")
    set_score_request = _request_setter("score")

    def _metadata_of(self, method: str) -> list[str]:
        """The method's named arguments other than X and y."""
        parameters = inspect.signature(getattr(self, method)).parameters if hasattr(self, method) else {}
        return [n for n, each in parameters.items() if n not in ("X", "y") and each.kind != each.VAR_KEYWORD]


def feature_names_out(schema: Schema, given: Any) -> Array:
    """As scikit-learn's transformers do it: columns without names are x0, x1, ..."""
    columns = schema.raw_columns()
    names = columns.feature_names or tuple(f"x{j}" for j in range(columns.n_features))
    if given is not None:
        given = tuple(map(str, given))
        if columns.feature_names and given != names:
            raise ParameterError("input_features is not equal to feature_names_in_")
        if len(given) != len(names):
            raise ParameterError(
                f"input_features should have length equal to number of features ({len(names)})"
            )
        names = given
    if encoder := schema.encoder:
        renamed = (replace(column, name=name) for column, name in zip(encoder.columns, names, strict=True))
        names = tuple(replace(encoder, columns=tuple(renamed)).feature_names())
    return np.array(names, object)


def not_fitted(message: str) -> NotFittedError:
    """A NotFittedError that also derives from scikit-learn's, if scikit-learn is imported."""
    return (_shared_error() if "sklearn" in sys.modules else NotFittedError)(message)


@cache
def _shared_error() -> type[NotFittedError]:
    from sklearn import exceptions

    members = {"__module__": NotFittedError.__module__, "__reduce__": lambda error: (not_fitted, error.args)}
    return type("NotFittedError", (NotFittedError, exceptions.NotFittedError), members)

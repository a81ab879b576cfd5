"""Every public name has a numpydoc docstring that matches its signature."""

import inspect
import re

import pytest

import madr_stream
from madr_stream.cluster import open_shards

from .pickle_cases import dense

PUBLIC = {name: getattr(madr_stream, name) for name in madr_stream.__all__} | {"open_shards": open_shards}
ESTIMATORS = [each for each in PUBLIC.values() if hasattr(each, "fit")]
METHODS = {
    f"{cls.__name__}.{name}": method
    for cls in ESTIMATORS
    for name, method in inspect.getmembers(cls, inspect.isfunction)
    if not name.startswith("_")
}


def entries(documented, section):
    """The names in a section that have a description."""
    found = re.search(rf"^{section}\n-+\n(.*?)(\n\n\w+\n-+\n|\Z)", inspect.getdoc(documented), re.M | re.S)
    return re.findall(r"^\**(\w+).*\n    \S", found[1], re.M) if found else []


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_the_documented_parameters_are_those_of_the_signature(name):
    documented = (PUBLIC | METHODS)[name]
    assert documented.__doc__.splitlines()[0].endswith(".")
    is_error = isinstance(documented, type) and issubclass(documented, Exception)
    expected = (
        [] if is_error else [each for each in inspect.signature(documented).parameters if each != "self"]
    )
    assert entries(documented, "Parameters") == expected


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_public_attribute_is_documented(cls):
    estimator = cls().fit(*dense(40, 0))
    public = {name for name in dir(estimator) if not name.startswith("_") and hasattr(estimator, name)}
    data = {name for name in public if not inspect.ismethod(getattr(estimator, name))}
    assert data | {"feature_names_in_", "gamma_", "target_names_"} == {
        *entries(cls, "Parameters"),
        *entries(cls, "Attributes"),
    }

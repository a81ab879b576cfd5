"""A model as one SELECT. An inner query codes the cells, and the prediction is a sum of terms over them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...data.chunk import Array
from ...data.encoding.expansion import SLOT_OPERATIONS, slot_tables
from ...errors import ParameterError
from ..model import LogLink, Model
from .coded import CodedRow
from .dialects import DIALECTS, Dialect, case, number
from .splines import spline_steps

__all__ = ["DIALECTS", "to_sql"]

LEAST_LOG = -700  # in PostgreSQL, an exponential that rounds to zero is an error
ADDED_AT_ONCE = 32  # DuckDB and SQLite refuse an expression that is 1,000 deep, as a plain sum of so many is


def to_sql(model: Model, dialect: str = "duckdb", keep: Sequence[str] = ()) -> tuple[str, list[str]]:
    """A query that gives `keep` and `prediction` from the table `data`, and the columns that it reads."""
    if kernel := model.features.kernel:
        raise ParameterError(
            f"SQL cannot hold a model with the {kernel.name} kernel; train with --kernel spline or linear"
        )
    if any(name.lower() == "prediction" for name in keep):
        raise ParameterError("--keep prediction would give the output two columns of that name")
    row = CodedRow(model.schema, DIALECTS[dialect])
    coef, offsets = np.asarray(model.prediction.coef), model.features.offsets
    intercept = model.prediction.intercept - (0 if offsets is None else coef @ offsets)
    steps = spline_steps(row, model.splines, coef) if model.splines else [(list(linear_terms(row, coef)), [])]
    kept = [(row.kept(name), row.dialect.name(name)) for name in keep]
    source, total = f"(\n{row.query()}\n) AS coded", number(intercept)
    for count, (terms, passed) in enumerate(steps, 1):
        total = summed([total, *terms])
        if count < len(steps) or model.link:
            columns = [*(alias for alias, _ in kept), *passed, f"CAST({total}\n  AS DOUBLE PRECISION) AS z"]
            row.dialect.require_room(len(columns))
            total, source = "z", f"(\n{_select(columns, source)}{row.dialect.barrier}\n) AS step{count}"
    if model.link:
        total = _amount(total, model.link, row.dialect)
    outputs = [f"{alias} AS {name}" for alias, name in kept]
    return _select(
        [*outputs, f"CAST({total}\n  AS DOUBLE PRECISION) AS prediction"], source
    ) + "\n", row.names


def _select(outputs: Sequence[str], source: str) -> str:
    return "SELECT\n  " + ",\n  ".join(outputs) + f"\nFROM {source}"


def _amount(z: str, link: LogLink, dialect: Dialect) -> str:
    """As `LogLink.amounts`. Clipping alone would pass over a NULL."""
    beyond = dialect.clipped(f"{z} - {number(link.ceiling)}", 0)
    size = f"exp({dialect.clipped(z, LEAST_LOG, link.ceiling)}) * (1 + {beyond})"
    amount = dialect.clipped(f"{number(link.factor)} * {size} - {number(link.shift)}", 0)
    return f"CASE WHEN {z} IS NOT NULL THEN {amount} END"


def summed(terms: Sequence[str]) -> str:
    while len(terms) > ADDED_AT_ONCE:
        terms = [f"({summed(terms[k : k + ADDED_AT_ONCE])})" for k in range(0, len(terms), ADDED_AT_ONCE)]
    return "\n    + ".join(terms)


def linear_terms(row: CodedRow, coef: Array) -> Iterator[str]:
    """One for each slot of the expansion that adds anything."""
    slots, features, values = slot_tables(row.encoder)
    effects = coef[features] * values
    for operation, place, feature, size, start, origin, scale, fill in slots.tolist():
        operation, table = SLOT_OPERATIONS[operation], effects[start : start + size + 1].tolist()
        if not (coef[feature] if operation in ("number", "gap") else any(table)):
            continue
        if operation == "number":
            yield f"{number(coef[feature])} * {row.scaled(place, origin, scale, fill)}"
        elif operation == "gap":
            yield f"CASE WHEN {row.value(place)} IS NULL THEN {number(coef[feature])} ELSE 0 END"
        elif operation == "code":
            yield row.by_code(place, list(map(number, table[:-1])))
        else:
            pairs = ((str(key), number(each)) for key, each in enumerate(table[:-1], int(origin)))
            yield case(row.calendar(place, operation), pairs, number(table[-1]))

"""What the variables of splines are: a matrix's columns, or the features of `Encoder.keyed`."""

from dataclasses import dataclass

from ..data import Schema
from ..data.encoding.encoder import CYCLES, NUMBERED
from .splines import Splines


@dataclass(frozen=True)
class Variable:
    number: int  # its place in a row
    column: int  # of the table
    part: str = "value"  # the `Term.meaning` of its term
    n_keys: int = 0  # if its values are whole numbers below this, each of which may have an effect of its own
    is_ordered: bool = True
    is_ranked: bool = False  # its keys run from the commonest to the rarest

    @property
    def is_cycle(self) -> bool:
        return self.part in NUMBERED

    @property
    def follows_date(self) -> bool:
        """Whether it is about constant within a day, and is not the date's own key."""
        return self.part in ("trend", "season", "month", "weekday")

    @property
    def has_line(self) -> bool:
        return not (self.n_keys or self.is_cycle)


def variables_of(schema: Schema) -> list[Variable]:
    if (encoder := schema.encoder) is None:
        return [Variable(j, j) for j in range(schema.n_features)]
    variables: list[Variable] = []
    for term in encoder.terms:
        column, n_keys = encoder.columns[term.column], 0
        if term.part == "key":
            n_keys = column.n_codes or len(column.days)  # any other day has no effect
        elif size := CYCLES.get(term.meaning):
            n_keys = 1 + size
        facts = term.column, term.meaning, n_keys, term.part != "key", bool(column.n_codes)
        variables += [Variable(len(variables) + k, *facts) for k in range(term.count)]
    return variables


def combined_columns(schema: Schema, splines: Splines) -> set[frozenset[int]]:
    """Of each term. A term of one column, such as of two parts of a time, has just that one."""
    variables = variables_of(schema)
    return {frozenset(variables[basis.variable].column for basis in term.bases) for term in splines.terms}

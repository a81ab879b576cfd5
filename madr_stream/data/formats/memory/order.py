"""Lazy tables whose rows may come in another order each time, so that no array can be paired with them."""

import re
from typing import Any

from ....errors import DataError
from .arrays import is_instance

# In the names of a frame's tasks. An array's own shuffles keep their order.
_DASK = re.compile(r"(disk|task|simple-?|p2p)shuffle-|shuffle-(collect|p2p)-|(hash|broadcast)-?join")
# In a query's plan. A sort counts, since it leaves the order of ties open, and so does a random draw,
# since the plan does not show its seed.
_POLARS = re.compile(
    r"(?m)^ *((?!ASOF)\w+ JOIN:|\w+\[maintain_order: false|SORT BY (?!.*maintain_order: true))"
    r"|\)\.(shuffle|sample)\(|sort_option=[^}]*maintain_order: false(?!.*\.over\()"
    r"|^ *SELECT .*\)\.(unique|top_k|top_k_by|value_counts|arg_sort)\("
)
_DUCKDB = re.compile(
    r"│ +(\w+_(JOIN|GROUP_BY|SAMPLE)|CROSS_PRODUCT|ORDER_BY|TOP_N|WINDOW) +[│├]"  # version 1
    r"|╭─ ([\w ]+ (Join|Group By|Sample)|Cross Product|Order By|Top N|Window) "
    r"|\brandom\(\)"
)


def require_fixed_order(name: str, *things: Any) -> None:
    """Refuse to pair X with the vector of this name, if any of these may reorder its rows."""
    if any(shuffles(each) or _is_unordered_query(each) for each in things):
        raise unpaired(name)


def unpaired(name: str) -> DataError:
    return DataError(
        f"the rows of X and {name} cannot be paired, since after a join, a grouping, a sort or a shuffle "
        "they may come in another order each time; give the whole table to open_dataset and name the "
        "columns there, or take both from one result: Dask's persist(), Polars' collect() or DuckDB's df()"
    )


def is_lazy(thing: Any) -> bool:
    """Whether this is one of Dask's arrays, frames or series."""
    frames = (is_instance(thing, "dask.dataframe", kind) for kind in ("DataFrame", "Series"))
    return is_instance(thing, "dask.array", "Array") or any(frames)


def shuffles(thing: Any) -> set[str]:
    """The names of the Dask tasks that move a frame's rows. A persisted result only keeps such a name."""
    if not (is_lazy(thing) or is_instance(thing, "dask.delayed", "Delayed")):
        return set()
    from dask.core import get_dependencies
    from dask.utils import key_split

    graph = dict(thing.__dask_graph__())
    keys = {str(key[0]): key for key in graph if isinstance(key, tuple)}
    needs = {name: get_dependencies(graph, key) for name, key in keys.items() if _DASK.search(name)}
    return {name for name in needs if set(map(key_split, needs[name])) - {key_split(name)}}


def _is_unordered_query(X: Any) -> bool:
    if is_instance(X, "polars", "LazyFrame"):
        return bool(_POLARS.search(X.explain(optimized=False)))
    if is_instance(X, "duckdb", "DuckDBPyRelation"):
        return bool(_DUCKDB.search(X.explain()))
    return False

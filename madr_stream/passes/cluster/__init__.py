"""The same passes on a Dask cluster. Dask is imported only once it is asked for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

from ...data import Dataset, ReadOptions, Schema, as_dataset
from ...data.inputs import read_options
from ...data.objects import require_own_target
from ...errors import ParameterError, extra
from ...system.resources import Resources
from ..jobs import Selection
from ..local import OnRows, Passes

__all__ = ["learned_from", "open_data", "open_passes", "open_shards", "open_through"]


def open_shards(
    client: Any, path_or_paths: Any, *, memory: str | float = "1GB", n_jobs: int | None = -1, **options: Any
) -> Dataset:
    """`open_dataset` on the workers of a Dask client, once for many fits.

    Parameters
    ----------
    client : dask.distributed.Client
        The cluster. Estimators need no `client` for the data set that this returns.
    path_or_paths : path, list of paths, Dask array or Dask frame
        Each file must be on at least one worker. This machine need not see it.
    memory : str or float, default "1GB"
        The budget of each worker, as a size or in bytes.
    n_jobs : int or None, default -1
        The threads of each worker. -1 means one for each of its cores.
    **options
        `features`, `target`, `weights`, `drop`, `categorical`, `groups`, `time`, `missing`, `missing_values`,
        `zero_based`, `n_features`, `header`, `format` and `sep`, as for `open_dataset`.
        For files, the target and weights are names, not arrays.

    Returns
    -------
    Dataset
        A context manager, which lets the workers release their rows.

    Raises
    ------
    DataError
        If the data cannot be read as asked, or a path means different files on different workers.
    """
    reading, y, weights = read_options(**options)
    opener = _opener(client, Resources.parse(memory, n_jobs), None, need_target=False)
    return opener.open(path_or_paths, y, weights, reading)


@contextmanager
def open_through(
    address: str,
    paths: Any,
    options: ReadOptions,
    resources: Resources,
    schema: Schema | None,
    need_target: bool,
) -> Iterator[Dataset]:
    """`open_files`, on the workers of the scheduler at this address."""
    if not find_spec("distributed"):
        raise ImportError(f"--scheduler needs {extra('cluster')}")
    from distributed import Client

    from .opening import Opener

    try:
        client = Client(address, set_as_default=False)
    except ValueError as error:
        raise ParameterError(f"--scheduler must be like tcp://HOST:8786, not {address!r}: {error}") from None
    with client:
        try:
            with Opener(client, resources, schema, need_target).files(paths, options) as dataset:
                yield dataset
        except Exception:
            if client.status == "running":
                raise
            raise OSError(f"lost the scheduler at {address}; see its log, and start it again") from None


def open_data(
    X: Any,
    y: Any,
    weights: Any,
    resources: Resources,
    client: Any,
    schema: Schema | None = None,
    need_target: bool = True,
) -> AbstractContextManager[Dataset]:
    """`as_dataset`, on the client's workers if there is one."""
    client = client or _client_of(X)
    if client is None:
        return as_dataset(X, y, weights, resources=resources, schema=schema, need_target=need_target)
    opener = _opener(client, resources, schema, need_target)
    if not isinstance(X, Dataset) or not (X.paths or _client_of(X)):
        return opener.open(X, y, weights, ReadOptions())
    require_own_target(y, weights)
    X.require_unchanged()
    if (
        _client_of(X) is client
        and need_target
        and schema in (None, X.schema)
        and X.resources == opener.resources
    ):
        X.require_target()
        return nullcontext(X)
    return _opened_again(opener, X)


def learned_from(dataset: Dataset, rows: Selection) -> AbstractContextManager[Dataset]:
    """All the rows, under an encoder that is learned from these alone."""
    if dataset.schema.encoder is None:
        return nullcontext(dataset)
    if (client := _client_of(dataset)) is None:
        return nullcontext(dataset.encoded_again(None, rows))
    opener = _opener(client, dataset.resources, None, need_target=True)
    opener.training = rows
    return _opened_again(opener, dataset)


def _opened_again(opener: Any, X: Any) -> Dataset:
    return opener.files(X.paths, X.options) if X.paths else opener.open(*X.arrays, X.options)


def open_passes(dataset: Dataset, resources: Resources, on_rows: OnRows | None = None) -> Passes:
    """Passes that run where the rows are. Workers keep the resources that their data was opened with."""
    if _client_of(dataset) is None:
        return Passes(dataset, resources, on_rows)
    from .dataset import ClusterPasses

    return ClusterPasses(dataset, on_rows)  # type: ignore[arg-type]


def _client_of(X: Any) -> Any:
    return getattr(X, "client", None) if isinstance(X, Dataset) else None


def _opener(client: Any, resources: Resources, schema: Schema | None, need_target: bool) -> Any:
    if not hasattr(client, "submit") or not hasattr(client, "nthreads"):
        raise ParameterError(f"client must be a dask.distributed.Client, not {client!r}")
    from .opening import Opener

    return Opener(client, resources, schema, need_target)

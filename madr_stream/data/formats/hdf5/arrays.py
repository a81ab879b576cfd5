"""One HDF5 dataset as a stored array: mapped where that is safe, and decoded where it is not."""

import os
from collections.abc import Callable
from functools import lru_cache, partial

import h5py
import numpy as np

from ....errors import DataError
from ....system.identity import FileIdentity, WatchedFile
from ....system.resources import Resources
from ...chunk import Array
from ...storage.stored import Field, Stored, map_file, stored
from ...storage.tiles import BandCache
from ..conventions import unpacked
from .chunks import Chunked, Sliced
from .markers import implied_markers
from .objects import Handle, attribute, element_type, is_standard, label, open_file, own_name
from .storage import raw_files, require_filters, require_written
from .virtual import Virtual

_MOST_OPEN = 32  # datasets; an open file takes a descriptor and half a megabyte


class Reader:
    """Opens datasets so that they share one cache, and each file one mapping.

    Parameters
    ----------
    resources : Resources
        The memory and threads for decoding.
    cache : BandCache, optional
        One that is shared with other readers.
    reopen : bool
        Whether the files may be closed, to be opened again a few at a time. Otherwise they are the
        caller's, who keeps them open and may write to them.
    """

    def __init__(self, resources: Resources, cache: BandCache | None = None, reopen: bool = False):
        self.resources, self._reopen = resources, reopen
        self.files: list[str] = []  # all that are read, also through links
        self.watched: list[WatchedFile] = []  # of these, the ones that a source must check
        self._cache = cache or BandCache(resources.memory // 4)
        self._known: dict[FileIdentity, WatchedFile] = {}
        self._mappings: dict[WatchedFile, Array] = {}
        self._reopened = lru_cache(_MOST_OPEN + 4 * resources.threads)(_reopened)

    def close(self) -> None:
        self._reopened.cache_clear()

    def watch(self, file: h5py.File) -> WatchedFile | None:
        """Note a file's identity, if it is on disk."""
        if file.mode != "r":
            file.flush()
        if not self._reopen and file.driver != "sec2":
            return None
        descriptor = file.id.get_vfd_handle() if file.driver == "sec2" else None
        watched = WatchedFile(file.filename, descriptor, self._held_by_caller(file))
        return self._known.setdefault(watched.identity, watched)

    def numbers(self, dataset: h5py.Dataset, transposed: bool = False) -> Stored:
        """The numbers that a dataset stands for, with NaN where they are missing."""
        if not dataset.id.valid:
            raise DataError("the HDF5 dataset's file has been closed")
        if dataset.dtype.base.kind not in "fiub" or not dataset.shape:
            raise DataError(f"{label(dataset)} must be an array of real numbers, not of {dataset.dtype}")
        if h5py.check_enum_dtype(dataset.dtype.base):
            raise DataError(f"{label(dataset)} is categorical, and regression needs numbers")
        if dataset.dtype.subdtype:
            array: Stored = Field(self.array(dataset), "values")
            array = stored(array.view(0, array.shape[0]).T) if transposed else array
        else:
            array = self.array(dataset, transposed)
        names = set(dataset.attrs)
        return unpacked(
            array,
            label(dataset),
            lambda name: attribute(dataset, name) if name in names else None,
            *implied_markers(dataset, array.dtype),
        )

    def array(self, dataset: h5py.Dataset, transposed: bool = False) -> Stored:
        """The elements as they are stored, whatever their type."""
        file, name, dtype = dataset.file, label(dataset), element_type(dataset)
        watched = self.watch(file)
        files = (*filter(None, [watched]), *raw_files(dataset))
        self.watched += files
        self.files += [each.name for each in files]
        if not dataset.size:
            return stored(np.empty(dataset.shape[:: -1 if transposed else 1], dtype))
        require_filters(dataset)
        require_written(dataset, -1 if transposed else 0)
        if dataset.is_virtual:
            virtual = Virtual(dataset, partial(self._track, file), transposed)
            self.files += virtual.paths
            return virtual
        standard = is_standard(dataset.id.get_type(), dataset.dtype)
        if (
            standard
            and watched
            and dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
            and not dataset.external
            and dataset.id.get_storage_size() == dataset.nbytes
            and file.driver == "sec2"
        ):
            array = self._map(dataset, watched).view(dtype).reshape(dataset.shape)
            return stored(array.T if transposed else array)
        handle, _ = self._track(file, dataset)
        sliced = (
            Sliced(dataset, handle, name, transposed)
            if dataset.chunks is None
            else Chunked(dataset, handle, name, transposed, standard, self._cache, self.resources)
        )
        sliced.files = files
        return sliced

    def _track(self, home: h5py.File, dataset: h5py.Dataset) -> tuple[Handle, list[WatchedFile]]:
        """How to get at a dataset later, and its file. `home` is the file that reading started from."""
        file = dataset.file
        if not self._reopen and file == home:
            return lambda: dataset, []
        watched = self._reopen and self.watch(file) or WatchedFile(file.filename)
        return partial(self._reopened, watched, own_name(dataset)), [watched]

    def _held_by_caller(self, file: h5py.File) -> Callable[[], bool]:
        """A test of whether the caller still has the file open, in which case it may write to it."""
        if not self._reopen:
            return lambda: True
        if file.mode == "r":  # HDF5 shares a file within a process, and with it the mode
            return lambda: False
        held = _open_files(file.id) - {file.id.id}
        return lambda: bool(held & _open_files(h5py.h5f.OBJ_ALL))

    def _map(self, dataset: h5py.Dataset, watched: WatchedFile) -> Array:
        descriptor, start = dataset.file.id.get_vfd_handle(), dataset.id.get_offset()
        if start + dataset.nbytes > watched.identity.size:
            raise DataError(f"{label(dataset)} is truncated: it runs past the end of the file")
        if watched not in self._mappings:
            # A mapping of HDF5's own descriptor would keep its lock for as long as any chunk lived.
            if os.path.exists(watched.path) and FileIdentity.of(watched.path) == watched.identity:
                with open(watched.path, "rb") as file:
                    self._mappings[watched] = map_file(file.fileno(), watched)
            else:
                self._mappings[watched] = map_file(descriptor, watched)
        return self._mappings[watched][start : start + dataset.nbytes]


def _reopened(file: WatchedFile, name: str) -> h5py.Dataset:
    """A dataset, which keeps its file open for as long as it is referred to."""
    file.require_unchanged(by_name=True)
    return open_file(file.path)[name]


def _open_files(where: object) -> set[int]:
    return {each.id for each in h5py.h5f.get_obj_ids(where, h5py.h5f.OBJ_FILE)}

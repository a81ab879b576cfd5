"""Telling a file's format: binary ones by their signature, and text by its name or else its first lines."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from ...errors import DataError
from ...system.calls import read_at
from ...system.urls import Url
from ..source import ReadOptions, Schema
from .stream import HEAD, PACKED, Stream

SUFFIXES = {
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".mat", ".nc", ".nc4"),
    "npy": (".npy",),
    "npz": (".npz",),
    "parquet": (".parquet", ".parq", ".pq"),
    "feather": (".feather", ".arrow", ".arrows", ".ipc"),
    "zarr": (".zarr",),
    "csv": (".csv", ".tsv", ".tab"),
    "libsvm": (".svm", ".libsvm", ".svmlight"),
}
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    "hdf5": re.escape(_HDF5),
    "npy": rb"\x93NUMPY",
    "npz": rb"(?s)PK\x03\x04.{26}[^\0]*\.npy",  # a zip file whose first member is an array
    "parquet": rb"PAR1[\0-\x08\x0e-\x1f]",  # and not a column's name
    "feather": rb"(?s)ARROW1\0\0|\xff{4}..\0\0",
}
_OLDER_FORMATS = {
    ".mat": "in MATLAB, save it with -v7.3",
    ".nc": "if it is classic netCDF, convert it with `nccopy -k nc4`",
}
_DATE = rb"\S*(\d[-/]\w+[-/]\d|\d\.\d\d?\.\d)\S*\s"  # which a time may follow, as a pair does a label
_PAIRS = re.compile(rb"(?!" + _DATE + rb")(\S+\s+)?(qid|-?\d+):[^\s:,;|]*(,\d+)?(\s+\S*:|\s*$)")
_NAMES = re.compile(rb"[^:]*[a-df-zA-DF-Z][^:]*")
_LABEL = re.compile(rb"[-+\d.eE]+")
_DEFAULTS = ReadOptions()


def file_format(path: str, options: ReadOptions = _DEFAULTS, model: Schema | None = None) -> str:
    """One of `FORMATS` other than "tsv"; or "empty" for text with no rows."""
    if isinstance(path, Url) or os.path.isdir(path):  # other URLs are downloaded, and other folders listed
        if options.format not in (None, "zarr"):
            raise DataError(f"{path} is a Zarr store, not {options.format}; leave out --format")
        return "zarr"
    named, head = named_format(path), b""
    with Stream(path, head_only=True) as stream, suppress(*stream.damage):  # its reader says where
        while len(head) < HEAD and (piece := stream.file.read1(HEAD - len(head))):
            head += piece
    signed = next((kind for kind, sign in _SIGNATURES.items() if re.match(sign, head)), None)
    plain_file = os.path.isfile(path) and not stream.packed
    if not signed and plain_file and _has_user_block(path):
        signed = "hdf5"
    if head.startswith(b"PK\x03\x04") and plain_file and _is_zipped_zarr(path):
        signed = "zarr"
    kind = {"tsv": "csv"}.get(options.format or "", options.format) or signed
    if not kind and named in (None, "csv", "libsvm"):
        if not stream.packed and len(head) < HEAD and not head.strip():
            return "empty"
        kind = _text_format(head, named, options, model)
    kind = kind or named or "libsvm"
    if kind not in ("csv", "libsvm") and not plain_file:
        remedy = "unpacked" if stream.packed else "saved to a file"
        raise DataError(f"{stream.name} must be {remedy} first: only text is read from an archive or a pipe")
    if kind == "hdf5" != signed:
        remedy = _OLDER_FORMATS.get(_suffix(path), "it may be cut off or misnamed")
        raise DataError(f"{path} is not an HDF5 file; {remedy}")
    return kind


def named_format(path: str) -> str | None:
    """The format that a file's name claims."""
    suffix = _suffix(path)
    return next((kind for kind, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def is_named_store(folder: str) -> bool:
    return folder.rstrip("/").lower().endswith(".zarr")


def is_zarr_folder(path: str) -> bool:
    return is_named_store(path) or any(os.path.exists(os.path.join(path, name)) for name in ZARR_MARKERS)


def zarr_root(names: Iterable[str]) -> str | None:
    """The prefix of a store's keys among a zip file's names. A zipped folder has its own name in front."""
    folders = [name[: name.rfind("/") + 1] for name in names if name.rpartition("/")[2] in ZARR_MARKERS]
    prefix = os.path.commonprefix(folders)
    return prefix[: prefix.rfind("/") + 1] if folders else None


def _is_zipped_zarr(path: str) -> bool:
    import zipfile

    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        return zarr_root(archive.namelist()) is not None
    return False


def _suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path.lower().replace(".zarr.zip", ".zarr"))
    return os.path.splitext(stem)[1] if suffix in PACKED else suffix


def _text_format(head: bytes, named: str | None, options: ReadOptions, model: Schema | None) -> str:
    lines = head.removeprefix(b"\xef\xbb\xbf").splitlines()[:100]
    lines = [text for line in lines if (text := line.partition(b"#")[0].strip())]
    longer = [line for line in lines if not _LABEL.fullmatch(line)]
    has_header = named == "csv" and bool(lines and _NAMES.fullmatch(lines[0]))
    if longer and not has_header and 2 * sum(bool(_PAIRS.match(line)) for line in longer) >= len(longer):
        return "libsvm"
    if named or b"\0" in head:
        return named or "libsvm"  # which refuses what is not text, and needs no extra to do so
    # Lone numbers are labels without features, or a table of one column.
    return "csv" if longer or options.sep or (model and model.zero_based is None) else "libsvm"


def _has_user_block(path: str) -> bool:
    """HDF5's own test, without the import: its signature may follow a block of 512, 1024... bytes."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return any(read_at(file.fileno(), 8, 1 << power) == _HDF5 for power in range(9, size.bit_length()))

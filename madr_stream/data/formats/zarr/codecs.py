"""From a chunk's bytes to its elements.

The zarr library decodes under one event loop. Here the usual codecs run on the caller's thread instead.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_ndarray
from zarr.abc.codec import BytesBytesCodec
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore, StorePath

from ...chunk import Array
from ...storage.tiles import require_whole_blosc

Metadata = dict[str, Any]  # an array's, as its JSON has it
Decode = Callable[[bytes], Array]
_COMPRESSORS = ("zstd", "gzip", "blosc", "crc32c")  # whose settings decoding does not need


def parsed(metadata: Metadata) -> Any:
    """An array of the zarr library's, with no chunks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of codecs and types that other libraries may lack
        return zarr.Array.from_dict(StorePath(MemoryStore()), metadata)


def codec_names(metadata: Any) -> list[str]:
    """The names of all the codecs in an array's metadata, or in a part of it."""
    if isinstance(metadata, list):
        return [name for each in metadata for name in codec_names(each)]
    if not isinstance(metadata, dict):
        return [metadata] if isinstance(metadata, str) else []
    own = [str(metadata[key]).removeprefix("numcodecs.") for key in ("id", "name") if key in metadata]
    parts = ("filters", "compressor", "codecs", "index_codecs", "configuration")
    return own + [name for part in parts for name in codec_names(metadata.get(part))]


def one_chunk(metadata: Metadata, shape: tuple[int, ...], **changes: Any) -> Metadata:
    """The metadata of an array that is one chunk of this shape."""
    grid = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "dimension_names": None,
    }
    return (
        metadata | {"shape": shape} | ({"chunks": shape} if metadata["zarr_format"] == 2 else grid) | changes
    )


def decoder(metadata: Metadata) -> tuple[Decode, bool]:
    """The decoder for an array of one chunk, and whether it runs on the caller's thread."""
    array = parsed(metadata)
    dtype, shape, axes, steps = array.dtype, array.shape, list(range(array.ndim)), []
    if dtype.kind not in "fiubV":
        return _through_zarr(array), False
    if metadata["zarr_format"] == 2:
        steps = [*array.filters, *array.compressors]
        axes = axes[:: -1 if metadata["order"] == "F" else 1]
    for codec in getattr(array.metadata, "codecs", ()):
        name, settings = (description := codec.to_dict())["name"], description.get("configuration", {})
        if name == "transpose":
            axes = [axes[axis] for axis in settings["order"]]
        elif name == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        elif name in _COMPRESSORS and name in numcodecs.registry.codec_registry:
            steps.append(numcodecs.get_codec({"id": name}))
        elif name.startswith("numcodecs.") and isinstance(codec, BytesBytesCodec):
            steps.append(numcodecs.get_codec({**settings, "id": name.removeprefix("numcodecs.")}))
        else:
            return _through_zarr(array), False
    stored_shape, back = [shape[axis] for axis in axes], np.argsort(axes).tolist()

    def decode(data: Any) -> Array:
        for step in reversed(steps):
            if step.codec_id == "blosc":
                require_whole_blosc(memoryview(data).cast("B"))
            data = step.decode(data)
        elements: Array = ensure_ndarray(data).reshape(-1, order="A").view(dtype)
        return elements.reshape(stored_shape).transpose(back)

    return decode, True


def _through_zarr(array: Any) -> Decode:
    key = array.metadata.encode_chunk_key((0,) * array.ndim)

    def decode(data: bytes) -> Array:
        place = StorePath(MemoryStore({key: Buffer.from_bytes(data)}))
        return np.asarray(zarr.Array(zarr.AsyncArray(array.metadata, place))[...])

    return decode

"""The two formats of `torch.save`: a zip archive, and the stream of pickles that preceded it."""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from nandiag.saved.formats.inert_pickle import InertUnpickler, check_nesting, pickle_length
from nandiag.saved.formats.mapped import flat_tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAX_COMPRESSION = 100

Unpickled = tuple[Any, set[str]]  # The content, and the classes that were stood in for.


def is_zip(data: memoryview) -> bool:
    return bytes(data[:4]) == b"PK\x03\x04"


def is_legacy(data: memoryview) -> bool:
    return _LEGACY_MAGIC in bytes(data[:32])


def read_zip(path: Path | IO[bytes], data: memoryview) -> Unpickled:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("the end of the archive is missing or damaged") from None
    with archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records:
            raise ValueError("it is a zip archive that torch.save did not write")
        if sum(info.file_size for info in records.values()) > _MAX_COMPRESSION * len(data):
            raise ValueError("it declares far more data than it stores")

        def record(name: str) -> memoryview:
            if name not in records:
                raise ValueError(f"its record {name} is missing")
            return _record(archive, records[name], data)

        if "byteorder" in records and bytes(record("byteorder")) != b"little":
            raise ValueError("it was written on a big-endian machine")
        return _unpickle(
            bytes(record("data.pkl")),
            lambda key, count, dtype: flat_tensor(record(f"data/{key}"), 0, count, dtype),
        )


def _record(archive: zipfile.ZipFile, info: zipfile.ZipInfo, data: memoryview) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:  # Someone packed the archive anew.
        with archive.open(info) as packed:
            return memoryview(bytearray(packed.read(info.file_size)))
    name_size, extra_size = struct.unpack_from("<HH", data, info.header_offset + 26)
    start = info.header_offset + 30 + name_size + extra_size
    record = data[start : start + info.file_size]
    # torch.load skips this, but a NaN made by a bad disk must not be blamed on the training.
    # The checksum is 0 if the writer was told not to compute it.
    if info.CRC and zlib.crc32(record) != info.CRC:
        raise ValueError(f"the checksum of {info.filename} is wrong")
    if isinstance(data.obj, mmap.mmap):  # Or the whole file would be in memory by its end.
        data.obj.madvise(mmap.MADV_DONTNEED)
    return record


def read_legacy(file: mmap.mmap) -> Unpickled:
    data = memoryview(file)
    pickles = []
    for _ in range(5):  # Magic number, version, system, content, and the storages' keys.
        start = file.tell()
        pickles.append(bytes(data[start : start + pickle_length(file)]))
    pickled, keys = pickles[3:]

    # The storages follow, measured in elements, and only the content tells their dtypes.
    dtypes: dict[str, torch.dtype] = {}

    def note_dtype(reference: Any) -> Any:
        if reference[0] == "storage":
            dtypes[reference[2]] = reference[1]
        return reference[1]

    InertUnpickler(pickled, note_dtype, tensors=False).load()
    storages, position = {}, file.tell()
    for key in InertUnpickler(keys, note_dtype).load():
        (count,) = struct.unpack_from("<q", data, position)
        storages[key] = flat_tensor(data, position + 8, count, dtypes[key])
        position += 8 + storages[key].nbytes
    return _unpickle(pickled, lambda key, _count, _dtype: storages[key])


def _unpickle(pickled: bytes, read: Callable[[str, int, torch.dtype], torch.Tensor]) -> Unpickled:
    storages: dict[str, torch.Tensor] = {}

    def load_storage(reference: Any) -> Any:
        if reference[0] == "module":  # The legacy format stores a class with its source.
            return reference[1]
        _, dtype, key, _device, count, *view = reference
        if any(view):
            raise ValueError("it holds storage views, which only very old torch versions wrote")
        if key not in storages or count == 0:  # Empty storages of any dtype may share a key.
            storages[key] = read(key, count, dtype)
        return storages[key]

    unpickler = InertUnpickler(pickled, load_storage)
    content = unpickler.load()
    check_nesting(content, len(pickled))
    return content, unpickler.stood_in

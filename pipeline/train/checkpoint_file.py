"""Builds and writes a checkpoint's safetensors file without holding the GIL for long.

`safetensors.torch.save` holds the GIL while it copies, which stops training. Here each tensor is
copied from the device straight to its place in the file's content.
"""

import json
import mmap
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from pipeline.io.storage import Location
from pipeline.train.batch_transfer import memory_file

_DTYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""In the order in which safetensors stores them. The widest come first, so that all are aligned."""


class ReusedMemory:
    """Host memory for one checkpoint after another. New memory costs more time than the copy."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None

    def take(self, size: int) -> memoryview:
        """Returns the memory, with any content. Its last user must be done with it."""
        if self._memory is None or len(self._memory) != size:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(self._memory)


def safetensors_content(
    tensors: Mapping[str, Tensor], memory: ReusedMemory | None = None
) -> memoryview:
    """Returns a safetensors file of the tensors, which may be on any device and in any layout."""
    dtypes = list(_DTYPE_NAMES)
    names = sorted(tensors, key=lambda name: (dtypes.index(tensors[name].dtype), name))
    entries, size = {}, 0
    for name in names:
        tensor = tensors[name]
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (size, size + tensor.nbytes),
        }
        size += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    content, offset = (memory or ReusedMemory()).take(len(header) + size), len(header)
    content[:offset] = header
    for tensor in (tensors[name] for name in names if tensors[name].numel()):
        place = torch.frombuffer(content, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        place.view(tensor.shape).copy_(tensor.detach())
        offset += tensor.nbytes
    return content


def write_buffer(content: memoryview, file: Location) -> None:
    """Writes the file atomically, as `Location.write_bytes` does.

    A remote storage's client gets a file to read, because it would copy bytes with the GIL held.
    """
    if file.is_local:
        file.write_bytes(content)  # type: ignore[arg-type]
        return
    with memory_file() as (copy, path):
        copy.write(content)
        copy.flush()
        file.upload(path)

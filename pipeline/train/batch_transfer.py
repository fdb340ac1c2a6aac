"""Passes a batch from a loader process to the trainer, through a reused file in memory.

Torch would create, send and map a new piece of shared memory for every tensor. Here the trainer
copies the bytes into tensors of its own, so the file can be reused while the batch is in use.
"""

import ctypes
import io
import mmap
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

_LARGE_BYTES = 2**16
"""A smaller copy takes less time than handing over the GIL."""
_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)
_CLOSE_ON_EXEC = 1


@contextmanager
def memory_file() -> Iterator[tuple[IO[bytes], Path]]:
    """Yields an empty file in memory, and a path at which this process can open it again.

    The size limit of /dev/shm does not apply, and a killed process leaves nothing behind. Outside
    Linux it is an ordinary temporary file.
    """
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python lacks it in `os`
    if create and (descriptor := create(b"virtex", _CLOSE_ON_EXEC)) >= 0:
        with open(descriptor, "w+b") as file:
            yield file, Path(f"/proc/self/fd/{descriptor}")
    else:
        with tempfile.NamedTemporaryFile() as named:
            yield named, Path(named.name)


class BatchFile:
    """Holds one batch at a time. It is created before the fork, so that both processes have it.

    The content is a pickle without the tensors, and then the bytes of each tensor.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._mapped = memoryview(b"")

    def write(self, batch: Any) -> list[int]:
        """Stores a batch, which may be anything that can be pickled. Returns its parts' sizes."""
        pickler = _TensorPickler(structure := io.BytesIO())
        pickler.dump(batch)
        layouts = [(each.dtype, tuple(each.shape), each.stride()) for each in pickler.tensors]
        description = pickle.dumps((layouts, structure.getvalue()))
        parts = [memoryview(description), *map(_bytes_of, pickler.tensors)]
        # The inherited file object would not know that other processes have moved the position.
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.seek(0)
            file.writelines(parts)
            file.truncate()
        return [len(part) for part in parts]

    def start_reading(
        self, sizes: Sequence[int], thread: Executor, *, pinned: bool
    ) -> Callable[[], Any]:
        """Starts copying the batch out of the file. Call the result to get the batch.

        The thread copies the large tensors, without the GIL. Torch's allocator reuses a pinned
        tensor's memory only after the asynchronous copies from it have ended.
        """
        if len(self._mapped) < sum(sizes):
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), sum(sizes)))
        layouts, structure = pickle.loads(self._mapped[: sizes[0]])
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=pinned)
            for dtype, shape, strides in layouts
        ]
        large, start = [], sizes[0]
        for tensor, size in zip(tensors, sizes[1:], strict=True):
            source, start = self._mapped[start : start + size], start + size
            if size >= _LARGE_BYTES:
                large.append((tensor, source))
            elif size:
                _move_with_gil(tensor.data_ptr(), _address(source), size)
        copying = thread.submit(_copy_without_gil, large)

        def finish() -> Any:
            copying.result()
            return _TensorUnpickler(structure, tensors).load()

        return finish


class _TensorPickler(pickle.Pickler):
    """Pickles a number in place of each plain tensor, and collects those tensors."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not _is_plain_tensor(value):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]


class _TensorUnpickler(pickle.Unpickler):
    """Reads what `_TensorPickler` wrote, and puts the tensors back."""

    def __init__(self, structure: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


def _is_plain_tensor(value: Any) -> bool:
    """True for a tensor that its dtype, shape, strides and bytes describe completely."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
        and not (value.is_conj() or value.is_neg())
    )


def _bytes_of(tensor: Tensor) -> memoryview:
    """Returns the memory from a tensor's first element to its last, without copying it."""
    if not tensor.numel():
        return memoryview(b"")
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return storage.numpy().data[start : start + (last + 1) * tensor.itemsize]


def _copy_without_gil(pairs: Sequence[tuple[Tensor, memoryview]]) -> None:
    """Copies each source to its target. Torch's own copy would start a thread for every core."""
    for target, source in pairs:
        ctypes.memmove(target.data_ptr(), _address(source), len(source))


def _address(memory: memoryview) -> int:
    """Returns the address of the first byte."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))

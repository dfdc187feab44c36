"""Keeps large CPU tensors in files, for a model that no one process has room for.

They are ordinary tensors, whose memory is a mapping that the kernel reads in and writes out.
"""

import contextlib
import contextvars
import ctypes
import mmap
import os
import platform
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.errors import InputError

MIN_BYTES = 1 << 20
RELEASE_SECONDS = 0.03

_LIBC = ctypes.PyDLL(None)  # keeps the GIL, for which a thread would wait again after each call
_is_on = contextvars.ContextVar("paging", default=False)


@contextlib.contextmanager
def enabled(on: bool = True) -> Iterator[None]:
    """Has `copy_of` use files in the block."""
    token = _is_on.set(on)
    try:
        yield
    finally:
        _is_on.reset(token)


def is_enabled() -> bool:
    return _is_on.get()


def is_large(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return is_dense and tensor.nbytes >= MIN_BYTES


def copy_of(tensor: Tensor, device: str | None = None) -> Tensor:
    """Returns a detached copy: in a file if that is `enabled` and worth it, else on `device`."""
    if is_enabled() and is_large(tensor):
        return in_file(tensor)
    return tensor.detach().to(device or tensor.device, copy=True)


def in_file(tensor: Tensor) -> Tensor:
    """Returns a copy in a temporary file, which goes with it. Raises InputError without room."""
    strides = torch.empty_like(tensor, device="meta").stride()
    copy = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return copy.set_(_new_storage(tensor.nbytes), 0, tensor.shape, strides).copy_(tensor.detach())


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Puts each large CPU tensor that the block makes into a file. No value changes."""
    moved = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        """For those that another thread has made, as `from_pretrained` does."""
        if parameter is None or not _is_plain(parameter):
            return
        if (storage := parameter.untyped_storage()) not in _releaser.storages:
            if storage not in moved:
                moved[storage] = _new_storage(storage.nbytes()).copy_(storage)
            place = parameter.storage_offset(), parameter.shape, parameter.stride()
            parameter.data = parameter.new_empty(0).set_(moved[storage], *place)

    with register_module_parameter_registration_hook(move), _NewTensorsInFiles():
        yield


def keep_out_of_memory(tensor: Tensor) -> None:
    """Call only for a tensor of `torch.load(mmap=True)` that nothing will write to."""
    _releaser.add(tensor.untyped_storage())


def _is_plain(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)
    return is_plain and value.is_cpu and is_large(value)  # type: ignore[attr-defined, arg-type]


class _NewTensorsInFiles(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if not (isinstance(result, Tensor) and _is_plain(result)):
            return result
        is_alias = func._schema.returns[0].alias_info  # type: ignore[attr-defined]
        is_alias = is_alias or result.untyped_storage() in _releaser.storages
        return result if is_alias else in_file(result)


def _new_storage(size: int) -> UntypedStorage:
    if platform.libc_ver()[0] == "glibc":
        _LIBC.malloc_trim(0)  # or else the tensors that files have replaced leave gaps as large
    try:
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)  # fails now, instead of SIGBUS later
            storage = UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", True, size)
    except OSError as error:
        raise InputError(
            f"--shard keeps large tensors in {tempfile.gettempdir()} for a while, and cannot: "
            f"{error.strerror}. Set TMPDIR to a disk with room for three times the model a worker."
        ) from None
    assert isinstance(storage, UntypedStorage)
    _releaser.add(storage)
    return storage


class _Releaser:
    """Unmaps the pages that have been used, which would otherwise count as this process's."""

    def __init__(self) -> None:
        self.storages = weakref.WeakKeyDictionary[UntypedStorage, int]()  # and their addresses
        self._lock, self._is_running = threading.Lock(), False

    def add(self, storage: UntypedStorage) -> None:
        with self._lock:
            self.storages[storage] = storage.data_ptr()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._work, name="paging", daemon=True).start()

    def _work(self) -> None:
        madvise = _LIBC.madvise
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        while self._release(madvise):
            time.sleep(RELEASE_SECONDS)

    def _release(self, madvise: Callable[[int, int, int], int]) -> bool:
        with self._lock:
            held = list(self.storages.items())  # so that no address is given to another meanwhile
            self._is_running = bool(held)
        for storage, address in held:
            skipped = -address % mmap.PAGESIZE
            length = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            if storage.data_ptr() == address and length > 0:
                madvise(address + skipped, length, mmap.MADV_DONTNEED)
        return bool(held)


_releaser = _Releaser()

"""A GPU that computes on the CPU. It refuses what CUDA refuses, and counts the host's waits.

`install` changes the process for good, so call it only in a process of the test's own.
"""

import collections
import contextlib
import copy
import re
import threading
import time
import traceback

import torch
import torch._dynamo  # first, since it inspects functions that `install` replaces
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ray_ddp.utils.device import PeakMemory, PeakRates, set_accelerator
from tests.gpu import kernels

TYPE = "standin"
aten = torch.ops.aten
INDEXING = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)
# The host must know their result, or its shape.
READING = (
    aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default,
    aten.masked_select.default, aten._unique2.default, aten.allclose.default,
)  # fmt: skip
# Their lengths are on the CPU by design.
PACKING = ("_pack_padded_sequence", "_pack_padded_sequence_backward", "_ctc_loss")
# What a CUDA kernel finds only as it runs, in the CPU's words.
ASSERTED = re.compile(
    "out of (range|bounds)|between 0 and 1|probability tensor|invalid multinomial"
)
NOT_INDEXED = (torch.uint16, torch.uint32, torch.uint64)


class StandIn(PeakMemory):
    """The Accelerator. Tests change its attributes to make other machines."""

    type, backend = TYPE, "gloo"
    gpus, memory = 4, 1 << 34
    largest_tensor = 1 << 34  # bytes; a larger one is out of memory
    is_old = False  # and so without bfloat16
    rates = PeakRates(half=4e9, tf32=2e9, fp32=1e9)
    has_failed = False  # after a kernel's assertion, every operation fails
    op_seconds = 0.0  # that a matrix product keeps the device busy, while the host goes on

    def __init__(self):
        self.on_wait = lambda where: None
        self.pins = collections.Counter()  # by thread
        self.current, self.peak, self.busy_until = threading.local(), 0, 0.0
        self._generators = []

    def count(self):
        return self.gpus

    def build(self):
        return "this torch is built for the stand-in"

    def has_bf16(self, device):
        return not self.is_old

    def peak_rates(self, device):
        return self.rates

    def select(self, device):
        before, self.current.index = self.device, device.index
        self._generators = self._generators or [torch.Generator() for _ in range(self.gpus)]
        torch.autograd.set_multithreading_enabled(False)  # it has a thread for the first GPU only
        return before

    @property
    def device(self):
        return torch.device(TYPE, getattr(self.current, "index", 0))

    def generators(self):
        return self._generators

    def pinned(self, tensor):
        if not is_pinned(tensor):
            self.pins[threading.current_thread().name] += 1
            tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
                tensor
            )
            tensor.untyped_storage().is_page_locked = True
        return tensor

    def event(self):
        return Event()

    def free_memory(self, device):
        return self.memory

    def allocators_peak(self, device):
        """Is the largest single tensor, which is enough to tell runs apart."""
        return self.peak

    def reset_allocators_peak(self, device):
        self.peak = 0

    def wait(self, what):
        files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        callers = (each for each in files if "/torch/" not in each[0] and each[0] != __file__)
        file, line = next(callers, ("torch", 0))
        self.on_wait(f"{what} at {file}:{line}")
        if (left := self.busy_until - time.perf_counter()) > 0:
            time.sleep(left)


gpu = StandIn()


class Event:
    def record(self):
        self.at = max(time.perf_counter(), gpu.busy_until)

    def synchronize(self):
        gpu.wait("an event")

    def elapsed_time(self, later):
        if later.at > time.perf_counter():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (later.at - self.at)


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


class OnGpu(torch.Tensor):
    """Claims to be on the device, and holds its values in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        if held.nbytes > gpu.largest_tensor:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {held.nbytes} B.")
        gpu.peak = max(gpu.peak, held.nbytes)
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            held.shape,
            held.stride(),
            held.storage_offset(),
            dtype=held.dtype,
            device=device,
        )
        made.held = held
        return made

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __format__(self, form):
        return format(self.item(), form) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        made = OnGpu(copy.deepcopy(self.held, memo), self.device).requires_grad_(self.requires_grad)
        vars(made).update({k: v for k, v in vars(self).items() if k != "held"})
        return made

    def __reduce_ex__(self, protocol):
        """A file of CUDA tensors is loaded onto the CPU."""
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        gpu.wait("tolist")
        return self.held.tolist()

    def new_tensor(self, values, **options):
        return torch.tensor(values, **{"dtype": self.dtype, "device": self.device} | options)

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if len(types) > 1:  # another subclass first turns its own into these
            return NotImplemented
        kwargs = dict(kwargs or {})
        given = _tensors_in([*args, *kwargs.values()])
        home = _check(function, args, kwargs, given)
        target = torch.device(kwargs.get("device") or home)
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        if target.type == "meta":
            return function(args[0].held, *args[1:], **kwargs | {"device": target})
        if target.type == "cpu":
            gpu.wait("a copy to the CPU")
        owners = {id(getattr(each, "held", each)): each for each in given}
        args, kwargs = _mapped(_held, args), {k: _mapped(_held, v) for k, v in kwargs.items()}
        with _drawing_on(home) if torch.Tag.nondeterministic_seeded in function.tags else NOTHING:
            result = _run(kernels.ON_CPU.get(function, function), args, kwargs)
        if function in (aten.addmm.default, aten.mm.default):
            gpu.busy_until = max(time.perf_counter(), gpu.busy_until) + gpu.op_seconds
        if torch.Tag.inplace_view in function.tags:  # such as squeeze_, which changes the shape
            _reshape(given[0], function, args, kwargs)
        if target.type == "cpu":
            return result
        if function is aten._pack_padded_sequence.default:
            return OnGpu(result[0], home), result[1]
        target = home if target.index is None else target
        is_written = function._schema.is_mutable or function.namespace == "c10d"

        def wrapped(each):
            return owners[id(each)] if is_written and id(each) in owners else OnGpu(each, target)

        return _mapped(wrapped, result)


NOTHING = contextlib.nullcontext()


def _run(kernel, args, kwargs):
    if not gpu.has_failed:
        try:
            return kernel(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            is_of_a_shape = re.search(
                "Dimension out|select|narrow|start|selected index", str(error)
            )
            if is_of_a_shape or not ASSERTED.search(str(error)):
                raise
            gpu.has_failed = True
    raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _held(tensor):
    return tensor.held if isinstance(tensor, OnGpu) else tensor


def _mapped(change, value):
    """torch's pytree would take most of the tests' time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(change, v) for v in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _tensors_in(value):
    found = []
    _mapped(found.append, value)
    return found


def _check(function, args, kwargs, given):
    """Returns the operation's device. Raises for a mix of devices, and notes any wait."""
    devices = list(dict.fromkeys(each.device for each in given if isinstance(each, OnGpu)))
    on_cpu = [each for each in given if not isinstance(each, OnGpu) and each.ndim]
    if function in READING:
        gpu.wait(function.name())
    if function is aten.copy_.default:
        is_queued = args[2:] == (True,) and all(map(is_pinned, on_cpu))
        if not isinstance(args[0], OnGpu) or (on_cpu and not is_queued):
            gpu.wait("a blocking copy")
        return devices[0]
    if function in INDEXING and isinstance(args[0], OnGpu):
        if args[0].dtype in NOT_INDEXED:
            raise NotImplementedError(f'"index_cuda" not implemented for {args[0].dtype}')
        indices = [each for each in args[1] if each is not None]
        if any(each.is_cpu or each.dtype is torch.bool for each in indices):
            gpu.wait("an index")
        on_cpu = [each for each in on_cpu if not any(each is index for index in indices)]
    written = args[0] if function._schema.is_mutable and args else None
    if isinstance(written, torch.Tensor) and not isinstance(written, OnGpu):
        on_cpu.append(written)  # also a number
    if len(devices) > 1 or (on_cpu and function.overloadpacket.__name__ not in PACKING):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {function} found "
            f"{' and '.join(map(str, devices + ['cpu'] * bool(on_cpu)))}"
        )
    is_strict = torch.get_deterministic_debug_mode() == 2
    if is_strict and function is aten.histc.default:
        raise RuntimeError(
            f"{function} does not have a deterministic implementation, but you set it."
        )
    return devices[0]


def _reshape(tensor, function, args, kwargs):
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        function(tensor, *args[1:], **kwargs)


@contextlib.contextmanager
def _drawing_on(device):
    own, hosts = gpu.generators()[device.index], torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _placed(device):
    return device if device.index is not None else gpu.device


def _empty(size, dtype=None, layout=None, device=None, pin_memory=None, memory_format=None):
    held = torch.empty(size, dtype=dtype, memory_format=memory_format or torch.contiguous_format)
    return OnGpu(held, _placed(device))


def _empty_strided(size, stride, dtype=None, layout=None, device=None, pin_memory=None):
    return OnGpu(torch.empty_strided(size, stride, dtype=dtype), _placed(device))


def _copy_from(source, target, non_blocking=False):
    """torch.tensor(values, device=...) comes here, with tensor subclasses turned off."""
    gpu.wait("a blocking copy")
    target.held.copy_(getattr(source, "held", source))
    return target


def _arange(start, end, step, dtype=None, layout=None, device=None, pin_memory=None):
    return OnGpu(torch.arange(start, end, step, dtype=dtype), _placed(device))


def _set_data(tensor, value):
    """Between the CPU and CUDA, torch lets `.data` change a tensor's device in place."""
    if isinstance(tensor, OnGpu) == isinstance(value, OnGpu):
        _DATA.__set__(tensor, value)
    else:
        is_parameter, other = isinstance(tensor, torch.nn.Parameter), value.detach()
        other.requires_grad_(tensor.requires_grad)
        hooks, attributes = tensor._backward_hooks, vars(tensor).copy()
        _replaced.append(other)
        torch._C._swap_tensor_impl(tensor, other)
        plain = torch.nn.Parameter if is_parameter else torch.Tensor
        tensor.__class__ = OnGpu if isinstance(value, OnGpu) else plain
        vars(tensor).update(attributes, _is_param=is_parameter)
        vars(tensor).pop("held", None)
        if not isinstance(value, OnGpu):
            del tensor._is_param
        tensor._backward_hooks = hooks
    if isinstance(value, OnGpu):
        tensor.held = value.held


class _Data:
    def __get__(self, tensor, kind):
        return _DATA if tensor is None else _DATA.__get__(tensor)

    def __set__(self, tensor, value):
        _set_data(tensor, value)


_DATA, _replaced, _library = torch._C.TensorBase.data, [], []


def install():
    if _library:
        return gpu
    _setup_privateuseone_for_python_backend(TYPE)
    module = getattr(torch, TYPE)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    library = torch.library.Library("aten", "IMPL")
    _library.append(library)
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    library.impl("arange.start_step", _arange, "PrivateUse1")
    library.impl("arange", lambda end, **options: _arange(0, end, 1, **options), "PrivateUse1")
    library.impl("arange.start", lambda a, b, **options: _arange(a, b, 1, **options), "PrivateUse1")
    kernels.register_autocast(library, TYPE)
    kernels.register_recurrent_layers(library)
    torch.Tensor.data = _Data()
    torch._has_compatible_shallow_copy_type = lambda one, other: True
    torch.Tensor.pin_memory = lambda tensor, device=None: gpu.pinned(tensor)
    torch.accelerator.current_device_index = lambda: gpu.device.index
    torch.accelerator.set_device_index = lambda index: gpu.select(torch.device(TYPE, index))
    dist.Backend.backend_capability["gloo"].append(TYPE)
    set_accelerator(gpu)
    return gpu


def allow_fsdp():
    """Gives FSDP the CPU's streams, which do nothing. The memory that it frees stays."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    module = getattr(torch, TYPE)
    for name in ("Stream", "Event", "stream", "current_stream"):
        setattr(module, name, getattr(torch.cpu, name))
    module.current_device, module.device_count = lambda: gpu.device.index, gpu.count
    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda tensor: None

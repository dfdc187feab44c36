"""All that depends on the kind of GPU. Tests put a stand-in in CUDA's place."""

import abc
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)  # in which a small update rounds to nothing

CPU = torch.device("cpu")
LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


class PeakRates(NamedTuple):
    """A device's operations a second in dense matrix products, by their type."""

    half: float
    tf32: float
    fp32: float


# In TFLOP/s, from NVIDIA's data sheets. The first pattern that a device's name holds counts.
PEAK_RATES = {
    "B200": (2250, 1100, 75),
    "H[12]00 NVL": (835, 417, 60),
    "H100 PCIe": (756, 378, 51),
    "H100|G?H200": (989, 494, 67),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "L4": (121, 60, 30.3),
    "A10": (125, 62.5, 31.2),
    "V100-SXM2": (125, 15.7, 15.7),
    "T4": (65, 8.1, 8.1),
}


def peak_rates_of(name: str) -> PeakRates | None:
    """Returns None for an unknown GPU, and for a slice of one."""
    known = (rates for kind, rates in PEAK_RATES.items() if re.search(rf"\b({kind})\b", name))
    found = None if "MIG" in name else next(known, None)
    return PeakRates(*(1e12 * rate for rate in found)) if found else None


class Event(Protocol):
    """A point in a device's queue of work."""

    def record(self) -> None:
        """Puts it after the work that is queued so far."""

    def synchronize(self) -> None:
        """Waits until the device has got there."""

    def elapsed_time(self, later: Self, /) -> float:
        """Returns the milliseconds between two events that the device has passed."""


class Accelerator(Protocol):
    """A kind of device that works through a queue while the host goes on. No method waits."""

    type: str  # as in torch.device
    backend: str  # of torch.distributed, for its tensors

    def count(self) -> int:
        """Returns how many this process can see, without starting any."""

    def build(self) -> str | None:
        """Says which of them this torch is built for and what it needs, or None if for none."""

    def has_bf16(self, device: torch.device) -> bool:
        """Tells whether the device computes in bfloat16, and does not merely emulate it."""

    def peak_rates(self, device: torch.device) -> PeakRates | None:
        """Returns None if they are not known."""

    def select(self, device: torch.device) -> torch.device:
        """Starts the device and makes it this thread's default. Returns the one to go back to."""

    def generators(self) -> Sequence[torch.Generator]:
        """Returns each device's global generator; none until one is started."""

    def pinned(self, tensor: Tensor) -> Tensor:
        """Returns a CPU tensor in memory from which a device can copy while the host goes on."""

    def event(self) -> Event:
        """Returns a new event of the default device."""

    def free_memory(self, device: torch.device) -> int:
        """Returns bytes."""

    def peak_memory(self, device: torch.device) -> int:
        """Returns the most bytes that tensors have taken at once since `reset_peak_memory`."""

    def reset_peak_memory(self, device: torch.device) -> None:
        """Call once the device is started."""

    def count_memory(self, device: torch.device, counts: bool) -> None:
        """Says whether what is allocated from now on counts for `peak_memory`."""


class PeakMemory(abc.ABC):
    """Gives an Accelerator a peak that leaves stretches out, from one that can only be reset."""

    _earlier_peak, _counts = 0, True

    @abc.abstractmethod
    def allocators_peak(self, device: torch.device) -> int: ...

    @abc.abstractmethod
    def reset_allocators_peak(self, device: torch.device) -> None: ...

    def peak_memory(self, device: torch.device) -> int:
        return max(self._earlier_peak, self.allocators_peak(device) if self._counts else 0)

    def reset_peak_memory(self, device: torch.device) -> None:
        self._earlier_peak, self._counts = 0, True
        self.reset_allocators_peak(device)

    def count_memory(self, device: torch.device, counts: bool) -> None:
        if counts != self._counts:
            self._earlier_peak, self._counts = self.peak_memory(device), counts
            self.reset_allocators_peak(device)


class Cuda(PeakMemory):
    type, backend = "cuda", "nccl"

    def count(self) -> int:
        return torch.cuda.device_count()

    def build(self) -> str | None:
        if not torch.backends.cuda.is_built():
            return None
        driver = LEAST_DRIVER.get((torch.version.cuda or "").partition(".")[0])
        kinds = ", ".join(torch.cuda.get_arch_list())  # none without a driver that works
        text = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
        text += f" and the GPUs {kinds}" if kinds else ""
        return text + (f", and needs NVIDIA driver {driver} or later" if driver else "")

    def has_bf16(self, device: torch.device) -> bool:
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)

    def peak_rates(self, device: torch.device) -> PeakRates | None:
        return peak_rates_of(torch.cuda.get_device_name(device))

    def select(self, device: torch.device) -> torch.device:
        before = torch.cuda.current_device() if torch.cuda.is_initialized() else device.index
        torch.cuda.set_device(device)
        torch.cuda.init()
        return torch.device(self.type, before)

    def generators(self) -> Sequence[torch.Generator]:
        return torch.cuda.default_generators if torch.cuda.is_initialized() else ()

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def event(self) -> Event:
        return torch.cuda.Event(enable_timing=True)

    def free_memory(self, device: torch.device) -> int:
        return torch.cuda.mem_get_info(device)[0]

    def allocators_peak(self, device: torch.device) -> int:
        return torch.cuda.max_memory_allocated(device)

    def reset_allocators_peak(self, device: torch.device) -> None:
        torch.cuda.reset_peak_memory_stats(device)


_accelerator: Accelerator = Cuda()


def accelerator() -> Accelerator:
    """Returns what --use-gpu uses."""
    return _accelerator


def set_accelerator(other: Accelerator) -> None:
    global _accelerator
    _accelerator = other


def is_gpu(device: torch.device) -> bool:
    return device != CPU and device.type == _accelerator.type  # reading `type` takes microseconds


def generator_of(device: torch.device | None) -> torch.Generator | None:
    """Returns the global generator of a GPU that is started, and None for any other device."""
    return _accelerator.generators()[device.index] if device and is_gpu(device) else None


def can_pin(tensor: Tensor) -> bool:
    """Is false for a subclass, which could lose its type, and for an expanded tensor."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.is_cpu and not tensor.is_quantized and 0 not in tensor.stride()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor on the device, without waiting for the work that is queued there."""
    if tensor.device == device:
        return tensor
    if is_gpu(device) and can_pin(tensor):
        return _accelerator.pinned(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def read_numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Returns each one's value, with one wait for each type and device among them."""
    groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for number, scalar in enumerate(scalars):
        groups.setdefault((scalar.dtype, scalar.device), []).append(number)
    values: dict[int, float] = {}
    for numbers in groups.values():
        flat = [scalars[n].reshape(()) if scalars[n].ndim else scalars[n] for n in numbers]
        values.update(zip(numbers, torch.stack(flat).tolist(), strict=True))
    return [values[number] for number in range(len(scalars))]


def storage_address(tensor: Tensor) -> int:
    """Returns where a dense tensor's storage begins, which is the same for all its views."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()

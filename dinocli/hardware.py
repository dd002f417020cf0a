"""The device, the precision, the limits of a container, and how a training step is executed."""

import math
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy.typing as npt
import psutil
import torch

from dinocli import distributed
from dinocli.errors import UserError, first_line, log
from dinocli.launching import ranks_on_this_machine, wanted_ranks

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:  # not Linux, or a controller that is not on
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Ours and those above it, whose limits hold too. A container may see its own at the root."""
    for entry in _words(_MEMBERSHIP):
        _, _, rest = entry.partition(":")
        controllers, _, name = rest.partition(":")
        # Version 2 has one tree, and lists no controllers.
        if name and (not controllers or controller in controllers.split(",")):
            group = PurePosixPath(name.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (group, *group.parents))


def cpu_quota() -> int | None:
    """The process's quota in whole cores. A thread beyond it makes the others wait."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or [
            word for name in ("quota", "period") for word in _words(folder / f"cpu.cfs_{name}_us")
        ]
        if len(words) == 2 and words[0].isdigit():  # no limit is `max`, or -1
            quotas.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(quotas, default=None)


def usable_cores() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def usable_memory() -> int:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (word for folder in _cgroups("memory") for name in names for word in _words(folder / name))
    return min([psutil.virtual_memory().total, *(int(word) for word in limits if word.isdigit())])


# In int8, what lies between the matrix products is in float32.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
_MEMORY_FOR_EACH_WORKER = 2**30  # a guess, which leaves room for the run itself


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        return str(self.device)

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def memory(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return usable_memory()

    def memory_in_use(self) -> int:
        """The peak so far on CUDA. Elsewhere the resident size, which stays near its peak."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return psutil.Process().memory_info().rss

    def automatic_workers(self) -> int:
        cores = usable_cores() // ranks_on_this_machine()
        # On a CPU the model is the bottleneck, and a worker would stall one of its threads.
        wanted = cores // 8 if self.device.type == "cpu" else max(1, min(cores - 2, 16))
        return min(wanted, usable_memory() // ranks_on_this_machine() // _MEMORY_FOR_EACH_WORKER)


# FLOP/s in 16 bits, of a device or of one CPU thread. Guesses: float32 is taken as a third of that.
_RATES = {"cuda": 1e14, "mps": 3e12, "cpu": 2e11}


def guessed_seconds(flops: float, hardware: Hardware, threads: int) -> float:
    """Right to within a small factor, and the same every time. It only guides defaults."""
    kind = hardware.device.type
    rate = _RATES[kind] * (threads if kind == "cpu" else 1)
    return flops / rate * (3 if hardware.precision == "fp32" else 1)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's caching allocator has a class of error for it. The driver and the libraries use words."""
    words = "out of memory|Invalid buffer size|DefaultCPUAllocator|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(words, str(error)))


@contextmanager
def torch_settings_restored() -> Iterator[None]:
    """Restore the thread count and the current CUDA device, which choosing hardware sets."""
    threads = torch.get_num_threads()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if torch.cuda.is_initialized():
            torch.cuda.set_device(device)


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    if precision == "int8" and device not in ("auto", "cpu"):
        raise UserError("int8 needs --device cpu.")
    if precision == "int8" and not torch.backends.mkldnn.is_available():
        raise UserError("int8 needs a torch with oneDNN, which that for a Mac lacks. Leave --precision out.")
    chosen = _choose_device("cpu" if precision == "int8" else device)
    if precision == "auto":
        precision = fastest_precision(chosen)
    if precision not in DTYPES:
        raise UserError(f"There is no precision {precision}. Use auto, fp32, bf16, fp16 or int8.")
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    # Torch counts the machine's cores, whatever a container's quota.
    if ranks_on_this_machine() > 1 or (cpu_quota() and "OMP_NUM_THREADS" not in os.environ):
        torch.set_num_threads(min(torch.get_num_threads(), max(1, usable_cores() // ranks_on_this_machine())))
    return Hardware(chosen, precision)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = _best_device()
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,2})?", name):
        raise UserError(f"There is no device {name}. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps: torch finds no Apple GPU here. Use --device cpu.")
    if not name.startswith("cuda"):
        return torch.device(name)
    index = int(name.partition(":")[2] or 0)
    found = torch.cuda.device_count()
    if wanted_ranks() > 1:
        index += int(os.environ.get("LOCAL_RANK", "0"))
        if index >= found:
            raise UserError(
                f"Each rank needs a CUDA device of its own, and there are {found}. Start fewer ranks."
            )
    if index >= found:
        advice = (not found and _why_the_card_is_unused()) or "Use --device auto."
        raise UserError(f"--device {name}: torch finds {found} CUDA devices here. {advice}")
    if reason := _why_too_old(index):
        raise UserError(f"--device {name}: {reason}")
    return torch.device("cuda", index)


def _best_device() -> str:
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            return "mps"
        _warn_of_an_unused_card(_why_the_card_is_unused())
        return "cpu"
    if wanted_ranks() > 1:  # each rank has its own card, and all must be on one kind of device
        return "cuda"
    for index in range(torch.cuda.device_count()):
        if not _why_too_old(index):
            return f"cuda:{index}"
    _warn_of_an_unused_card(_why_too_old(0))
    return "cpu"


def _why_too_old(index: int) -> str:
    """Explain a card that is older than all that this torch has kernels for. Others give no text."""
    built = [
        int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built, default=0):
        return ""
    return (
        f"The {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this torch "
        f"needs {min(built) / 10} or more. Install one for an older CUDA, as "
        "https://pytorch.org/get-started/locally/ shows."
    )


def _why_the_card_is_unused() -> str:
    """Explain an idle NVIDIA card. There is no text where there is none, or the user has hidden it."""
    program = shutil.which("nvidia-smi")
    if program is None or "CUDA_VISIBLE_DEVICES" in os.environ:
        return ""
    try:
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "NVIDIA's driver is installed, but nvidia-smi gets no answer from a card."
    card, _, driver = answer.partition("\n")[0].rpartition(", ")
    cause = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return card and (
        f"Torch cannot use the {card}: its driver is {driver}, and this torch {cause}. Update the driver, or "
        "install the torch that suits it, as https://pytorch.org/get-started/locally/ shows."
    )


@cache
def _warn_of_an_unused_card(reason: str) -> None:
    if reason:
        log.warning(f"{reason} Going on with the CPU; --device cpu does so in silence.")


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp32"
    return "bf16" if cpu_has_bf16() else "fp32"


@cache
def cpu_has_bf16() -> bool:
    """Whether bf16 is in the CPU's instructions. Other CPUs emulate it, which is slower than fp32."""
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and torch.backends.mkldnn.is_available()


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host's tensor, in memory from which that device can copy without making the host wait."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: npt.NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return pinned(tensor, device).to(device, non_blocking=True)


def marker(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that is queued by now, and for none that is queued later."""
    if device.type != "cuda":
        return lambda: None
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event.synchronize


def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy to the host. The function that it returns waits for that, and gives it."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    wait = marker(tensor.device)

    def arrived() -> torch.Tensor:
        wait()
        return copy

    return arrived


T = TypeVar("T")
BATCHES_AHEAD = {"cuda": 1}


def queued_ahead(started: Iterable[T], device: torch.device) -> Iterator[T]:
    """Gives each batch only once the next is started, so that a card works while its results are used."""
    queue: deque[T] = deque()
    for each in started:
        queue.append(each)
        if len(queue) > BATCHES_AHEAD.get(device.type, 0):
            yield queue.popleft()
    yield from queue


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload_ahead(pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `upload`, on a stream of its own, so that the copy overlaps the work that is queued already."""
    if device.type != "cuda" or pixels.is_cuda:
        return pixels.to(device)
    with torch.cuda.stream(_copy_stream(device)):
        moved = upload(pixels, device)
    working = torch.cuda.current_stream(device)
    working.wait_stream(_copy_stream(device))
    moved.record_stream(working)
    return moved


@dataclass(frozen=True)
class Execution:
    hardware: Hardware
    micro_batch: int = 1
    threads: int = 1
    compiled: bool = False
    checkpointing: bool = False
    parallel: str = "ddp"
    graphed: bool = False  # the whole step is one CUDA graph
    caches_gradients: bool = False  # so that a loss over many micro-batches holds the activations of one

    @property
    def fixed_shapes(self) -> bool:
        """Whether no shape or branch may follow a value. A CPU is faster if it skips what it can."""
        return self.graphed or self.hardware.device.type != "cpu"

    @property
    def sharded(self) -> bool:
        return self.parallel == "fsdp" and distributed.world_size() > 1

    def compiler_settings(self) -> AbstractContextManager[Any]:
        # One graph for each shape serves every block. Shapes are few, but more than torch's default of 8.
        return torch._dynamo.config.patch(recompile_limit=64) if self.compiled else nullcontext()


def repays_compiling(hardware: Hardware, seconds: float, enough: float) -> bool:
    """Whether a job of so many seconds is long enough, on a machine that has what compiling needs."""
    has_compiler = (
        os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    )  # for Triton's launcher
    return hardware.device.type == "cuda" and seconds >= enough and bool(has_compiler and find_spec("triton"))


@cache
def can_compile(device: torch.device) -> bool:
    """Found by trying, since compilers, headers and Triton can each be missing."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # each missing piece raises its own kind
        cause = first_line(error)
        log.warning(f"torch cannot compile here, so the run goes on with train.compile=false. ({cause})")
        return False
    return True

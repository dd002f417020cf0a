"""Starting the ranks of `--ranks N` on this machine. It needs no torch."""

import ctypes
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import cache

from dinocli.errors import DinoError, UserError

STORE_VARIABLE = "DINO_RENDEZVOUS_FILE"
_PARENT_VARIABLE = "DINO_LAUNCHER_PID"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def stop_signals() -> list[int]:
    """Those that ask a command to stop. Under nohup, a closed terminal does not."""
    return [
        each for each in _STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN
    ]


def wanted_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if wanted_ranks() > 1 else 1


def own_rank() -> int:
    return int(os.environ["RANK"]) if wanted_ranks() > 1 else 0


def must_launch(ranks: int | None) -> bool:
    """Whether this process should start the ranks, rather than be one."""
    if wanted_ranks() > 1 and ranks not in (None, wanted_ranks()):
        raise UserError(f"--ranks is {ranks}, but the launcher started {wanted_ranks()}. Leave --ranks out.")
    if (ranks or 1) > 1 and sys.platform == "win32":
        raise UserError(
            "--ranks does not work on Windows, where torch has no NCCL and ranks cannot be asked to save. "
            "Leave it out, or run in WSL 2."
        )
    if _PARENT_VARIABLE in os.environ:
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    return wanted_ranks() == 1 and (ranks or 1) > 1


def _exit_with_launcher() -> None:
    while os.getppid() == int(os.environ[_PARENT_VARIABLE]):
        time.sleep(0.2)
    os._exit(1)


def launch(ranks: int, arguments: Sequence[str], reads_input: bool) -> int:
    """Run the same command once for each rank, and return the first one's exit status."""
    with tempfile.TemporaryDirectory() as folder:
        piped = os.path.join(folder, "input")
        with open(piped, "wb") as file:
            file.write(sys.stdin.buffer.read() if reads_input else b"")
        shared = {
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            STORE_VARIABLE: f"{folder}/store",
            _PARENT_VARIABLE: os.getpid(),
        }
        processes = []
        for rank in range(ranks):
            settings = {
                name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()
            }
            with open(piped, "rb") as source:
                # In sessions of their own, so that each Ctrl-C reaches them once, through us.
                command = [sys.executable, "-m", "dinocli", *arguments]
                processes.append(
                    subprocess.Popen(command, stdin=source, env=os.environ | settings, start_new_session=True)
                )

        def forward(number: int, _: object) -> None:
            for process in processes:
                process.send_signal(number)

        for number in stop_signals():
            signal.signal(number, forward)
        try:
            return _supervise(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _supervise(processes: Sequence["subprocess.Popen[bytes]"]) -> int:
    while (status := processes[0].poll()) is None:
        for rank, process in enumerate(processes[1:], 1):
            if process.poll() in (0, *(128 + number for number in _STOP_SIGNALS)):
                continue  # it ended in good order, and the first may still be writing
            if process.returncode is not None:
                raise _died(rank, process.returncode)
        time.sleep(0.05)
    for rank, process in enumerate(processes):
        if status and (process.poll() or 0) < 0:
            raise _died(rank, process.returncode)
    return status


def _died(rank: int, status: int) -> DinoError:
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return DinoError(
        f"Rank {rank} {how}, so the others were stopped. A run resumes from its last checkpoint."
    )


_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@cache
def keep_freed_memory() -> None:
    """Stop glibc returning large buffers to the kernel, which would zero them again every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

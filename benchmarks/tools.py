"""What the benchmarks share."""

import os
import subprocess
import sys
import time
from statistics import median


def run_measured(command, **options):
    """Standard output, and the peak resident bytes of the command's largest process."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed:\n{output[-2000:]}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def alternate(contestants, rounds):
    """Each one's median seconds. They take turns, so that a machine's slow spells fall on all alike."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds[1:]) for name, seconds in times.items()}

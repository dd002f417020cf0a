"""Peak memory of `dino knn-eval` with 1,000,000 × 384 references and 10,000 queries.

Usage, from the project's root: python -m benchmarks.knn_memory
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.tools import run_measured

ROWS = {"references": 1_000_000, "queries": 10_000}


def write_sets(folder):
    rng = np.random.default_rng(0)
    centres = 0.25 * rng.standard_normal((1000, 384), np.float32)
    for name, rows in ROWS.items():
        labels = rng.integers(1000, size=rows)
        vectors = rng.standard_normal((rows, 384), np.float32) + centres[labels]
        paths = [f"{name}/class-{label:04}/image-{row:07}.jpg" for row, label in enumerate(labels)]
        np.savez(Path(folder, name), embeddings=vectors, labels=labels.astype("U4"), paths=paths)


def main():
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_sets, args=(folder,))
        writer.start()
        writer.join()
        start = time.perf_counter()
        files = [f"{folder}/{name}.npz" for name in ROWS]
        output, peak = run_measured(
            [sys.executable, "-m", "dinocli", "knn-eval", *files, "--device", "cpu", "-q"]
        )
    print("\n".join(output.splitlines()[:4]))
    print(
        f"\nPeak {peak / 1e9:.2f} GB, of which the vectors are 1.55 GB; {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    main()

"""Time and memory to list a folder of empty image files, and what each data worker then adds.

Usage, from the project's root: python -m benchmarks.listing 100000 1000000
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import closing

import psutil

from dinocli.data.finding import find_images
from dinocli.data.loader import map_in_order


class Toucher:
    def __init__(self, images):
        self.images = images

    def __call__(self, _):
        sum(map(len, self.images.paths()))
        return psutil.Process().memory_full_info().uss


def measure(folder):
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    images = find_images([folder])
    seconds, grown = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    with closing(map_in_order(Toucher(images), range(2), 2, 2)) as private:
        print(
            f"{len(images):,} paths: {seconds:.1f} s, {grown / 1e6:.0f} MB; a worker that reads them "
            f"all owns {max(private) / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        made = 0
        for count in sorted(map(int, sys.argv[1:])):
            for index in range(made, count):
                folder = f"{root}/class-{index // 1000:04}"
                if index % 1000 == 0:
                    os.mkdir(folder)
                    os.close(os.open(f"{folder}/.empty", os.O_CREAT))
                os.link(f"{folder}/.empty", f"{folder}/image-of-a-usual-name-{index:08}.jpg")
            made = count
            fresh = multiprocessing.Process(target=measure, args=(root,))
            fresh.start()
            fresh.join()

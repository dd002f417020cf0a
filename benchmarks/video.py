"""The processor time and the memory that it takes to list a clip, and to decode its sampled frames.

Usage, from the project's root: python -m benchmarks.video CLIP
"""

import sys
import time

import psutil

from dinocli.data.finding import find_images
from dinocli.data.repeated_frames import without_repeated_frames
from dinocli.options import DecodeOptions


def main():
    began = time.process_time()
    frames = find_images(sys.argv[1:])
    listed = time.process_time()
    held = psutil.Process().memory_info().rss
    without_repeated_frames(frames, DecodeOptions())
    grown = (psutil.Process().memory_info().rss - held) / 1e6
    print(f"{len(frames):,} frames: listed in {listed - began:.2f} s")
    print(f"decoded in {time.process_time() - listed:.1f} s, with {grown:.0f} MB more memory")


if __name__ == "__main__":
    main()

"""Train on a folder, then print the image most like each of the first few.

Usage: python examples/similar_images.py IMAGES [RECIPE]
"""

import sys

import numpy as np

import dinocli


def main(images: str, recipe: str = "refine") -> None:
    summary = dinocli.train(recipe, images)
    model = dinocli.load_model(summary["run"])
    vectors, paths, _ = dinocli.embed(images, model, l2=True)
    for row in range(min(5, len(paths))):
        cosines = vectors @ vectors[row]
        cosines[row] = -np.inf
        print(f"{paths[row]} is most like {paths[cosines.argmax()]} (cosine {cosines.max():.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What students keep of a refined run's k-NN, in fp32 and in int8.

SETs and --out are those of `benchmarks.refining`, whose runs are the teachers. What is missing is made.

Usage, from the project's root: python -m benchmarks.distilling SET... --out FOLDER [--minutes 10]
"""

import json

import numpy as np

from benchmarks.refining import dino, measure, parser_for_sets, train

STUDENTS = {"student": [], "resnet": ["--set", "model.init=timm/resnet18.a1_in1k"]}


def score(model, images, vectors, precision):
    if not vectors.exists():
        dino("embed", images / "labelled.csv", "-m", model, "-o", vectors, "--precision", precision)
    return json.loads(dino("knn-eval", vectors, "--json"))["models"][0]["results"][0]["top1"]


def mean_cosine(*files):
    first, second = (np.load(file)["embeddings"] for file in files)
    return ((first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)).mean()


def report(images, arguments):
    def place(name):
        return arguments.out / f"{images.name}-{name}"

    for name in ("released", "refine"):
        print(f"{images.name}, {name}: k-NN {measure(name, images, arguments)[0]:.1f}", flush=True)
    for name in arguments.students:
        plain, quantised = place(f"{name}-fp32.npz"), place(f"{name}-int8.npz")
        if not plain.exists():
            train(
                "distill",
                images / "images",
                place(name),
                arguments,
                "--teacher",
                place("refine"),
                *STUDENTS[name],
            )
        line = f"{images.name}, {name}: k-NN {score(place(name), images, plain, 'fp32'):.1f}"
        if name == "student":  # only a vision transformer runs in int8
            line += f"; in int8 {score(place(name), images, quantised, 'int8'):.1f}"
            line += f", with a mean cosine of {mean_cosine(plain, quantised):.4f}"
        print(line, flush=True)


def main():
    parser = parser_for_sets(__doc__)
    parser.add_argument("--students", nargs="*", default=["student"], choices=list(STUDENTS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for images in arguments.sets:
        report(images, arguments)


if __name__ == "__main__":
    main()

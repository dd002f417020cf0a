import sys
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import options
from dinocli.cli.console import progress_bar
from dinocli.cli.shared import RuntimeOptions, hand_over_to_ranks
from dinocli.errors import counted, log


def embed(
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...", help="Folders, images, lists or tables; - reads paths from standard input."
        ),
    ],
    model: options.OneModel = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=".npz, .npy, .parquet, .csv or .jsonl.",
            show_default="JSON Lines in a pipe, else embeddings.npz",
        ),
    ] = None,
    pool: Annotated[options.Pools, typer.Option(metavar="KIND", help=options.POOL_HELP)] = options.Pools.cls,
    size: options.Size = None,
    fit: options.Fit = None,
    l2: Annotated[bool, typer.Option("--l2", help="Scale each vector to length 1.")] = False,
    layer: options.Layer = None,
    batch_size: options.BatchSize = None,
    ranks: options.Ranks = None,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Turn images into feature vectors."""
    hand_over_to_ranks(ranks, reads_input="-" in images)

    from dinocli.features.embedded import provenance
    from dinocli.features.embedder import Embedder, FeatureSpec, parse_size
    from dinocli.features.files import check_target, write_embeddings
    from dinocli.features.files.content import Content
    from dinocli.features.files.text import stream_jsonl
    from dinocli.features.ranges import decodings_for
    from dinocli.ranks import is_first, joined
    from dinocli.weights.loading import load_model

    if output is None and sys.stdout.isatty():
        output = Path("embeddings.npz")
    if output == Path("-"):
        output = None
    if output is not None:
        check_target(output, images)
    features = FeatureSpec(pool.value, parse_size(size), fit and fit.value, l2, layer)
    hardware, found = runtime.hardware(), runtime.find_images(images, for_labels=True)
    loaded = load_model(model)
    (decoding,) = decodings_for([loaded], runtime.decoding(), found if runtime.measures_range else None)
    embedder = Embedder(loaded, features, hardware, decoding, batch_size)
    found = embedder.cut(found)
    # In a pipeline the next command may be writing to the same terminal, so no bar is drawn over it.
    with (
        joined(hardware.device),
        progress_bar("Embedding", len(found), live=output is not None) as advance,
        closing(embedder.stream(found, advance)) as batches,
    ):
        content = Content(found, embedder.shape, provenance(embedder), batches)
        if not is_first():
            deque(batches, maxlen=0)  # the others only help
            return
        if output is None:
            stream_jsonl(sys.stdout, content)
            return
        write_embeddings(output, content)
    log.info(
        f"Wrote {counted(content.written, 'embedding')} of {' × '.join(map(str, embedder.shape))} "
        f"numbers to {output}."
    )

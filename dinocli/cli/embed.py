import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import flags
from dinocli.cli.console import progress_bar
from dinocli.cli.shared import RuntimeOptions, hand_over_to_ranks
from dinocli.errors import counted, log
from dinocli.launching import own_rank


def embed(
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...", help="Folders, images, lists or tables; - reads paths from standard input."
        ),
    ],
    model: flags.OneModel = None,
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
    pool: Annotated[flags.Pools, typer.Option(metavar="KIND", help=flags.POOL_HELP)] = flags.Pools.cls,
    size: flags.Size = None,
    fit: flags.Fit = None,
    l2: Annotated[bool, typer.Option("--l2", help="Scale each vector to length 1.")] = False,
    layer: flags.Layer = None,
    batch_size: flags.BatchSize = None,
    ranks: flags.Ranks = None,
    overwrite: flags.Overwrite = False,
    *,
    runtime: RuntimeOptions,
) -> None:
    """Turn images into feature vectors."""
    hand_over_to_ranks(ranks, reads_input="-" in images)

    from dinocli import files
    from dinocli.distributed import broadcast, is_main, joined
    from dinocli.embedding.embedder import Embedder, FeatureSpec, parse_size
    from dinocli.embedding.embeddings import provenance
    from dinocli.embedding.formats import Content, stream_jsonl
    from dinocli.embedding.rows import check_format, format_of, write_embeddings
    from dinocli.embedding.setup import decodings_for
    from dinocli.weights.loading import load_model

    path = output or Path("embeddings.npz" if sys.stdout.isatty() else "-")
    to_file, features = (
        path != Path("-"),
        FeatureSpec(pool.value, parse_size(size), fit and fit.value, l2, layer),
    )
    with ExitStack() as stack:
        out = None
        if to_file and not own_rank():
            check_format(path, features.pool)
            companions = format_of(path).companions
            out = stack.enter_context(
                files.output("embed", path, overwrite, images, is_default=not output, companions=companions)
            )
        hardware, found = runtime.hardware(), runtime.find_images(images, for_labels=True)
        if out:
            out.protect(found.files())
        loaded = load_model(model)
        (decoding,) = decodings_for([loaded], runtime.decoding(), [found], runtime.measures_range)
        embedder = Embedder(loaded, features, hardware, decoding, batch_size)
        found = embedder.cut(found)
        stack.enter_context(joined(hardware.device))
        # In a pipeline the next command may be writing to the same terminal, so no bar is drawn over it.
        advance = stack.enter_context(progress_bar("Embedding", len(found), live=to_file))
        if out is None:
            start = broadcast(0) if to_file else 0  # the first rank knows where an earlier command stopped
            batches = stack.enter_context(closing(embedder.stream(found, advance, start=start)))
            if is_main():
                stream_jsonl(sys.stdout, Content(found, embedder.shape, provenance(embedder), batches))
            deque(batches, maxlen=0)  # the other ranks only help
            return
        written = write_embeddings(out, embedder, found, advance)
    shape = " × ".join(map(str, embedder.shape))
    log.info(f"Wrote {counted(written, 'embedding')} of {shape} numbers to {out.path}.")

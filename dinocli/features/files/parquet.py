"""Parquet, through the optional pyarrow."""

import math
import os
from itertools import islice
from pathlib import Path

import numpy as np

from dinocli.data.sources.image_set import COLUMNS
from dinocli.errors import optional_module
from dinocli.features.embedded import Embedded
from dinocli.features.files.content import Content, column_of, read_header

_KEY = b"dinocli"
_NUMBERS_IN_A_GROUP = 2**21


def valid_utf8(text: str | None) -> str | None:
    return text and os.fsencode(text).decode("utf-8", "backslashreplace")


def write(path: Path, content: Content) -> None:
    arrow, parquet = (optional_module(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    kind = arrow.float32()
    for size in reversed(content.shape):
        kind = arrow.list_(kind, size)
    names = ["path", *content.columns]
    schema = arrow.schema(
        [*((name, arrow.string()) for name in names), ("embedding", kind)], {_KEY: content.header()}
    )
    records = content.records()
    with parquet.ParquetWriter(path, schema, use_dictionary=names[1:]) as writer:
        while group := list(islice(records, max(1, _NUMBERS_IN_A_GROUP // math.prod(content.shape)))):
            values = arrow.array(np.stack([vector for _, vector in group]).ravel())
            for size in reversed(content.shape):
                values = arrow.FixedSizeListArray.from_arrays(values, size)
            texts = [[valid_utf8(record[name]) for record, _ in group] for name in names]
            writer.write_table(arrow.table([*texts, values], schema=schema))


def is_embedding_table(path: Path) -> bool:
    try:
        return "embedding" in optional_module("pyarrow.parquet", "Parquet").read_schema(path).names
    except ValueError:
        return False


def read(path: Path) -> Embedded:
    file = optional_module("pyarrow.parquet", "Parquet").ParquetFile(path)
    schema, rows = file.schema_arrow, file.metadata.num_rows
    made_with = read_header((schema.metadata or {}).get(_KEY), path)
    vectors, filled = np.empty((0, 0), np.float32), 0
    for batch in file.iter_batches(4096, columns=["embedding"]):
        values, shape = batch["embedding"], []
        while hasattr(values, "flatten"):
            shape.append(len(values[0]))
            values = values.flatten()
        if not filled:
            vectors = np.empty((rows, *shape), np.float32)
        vectors[filled : filled + len(batch)] = values.to_numpy().reshape(len(batch), *shape)
        filled += len(batch)
    texts = file.read([name for name in ("path", *COLUMNS) if name in schema.names]).to_pydict()
    labels, splits, groups = (column_of(texts.get(name), rows) for name in COLUMNS)
    return Embedded(vectors, texts["path"], labels, splits, groups, made_with)

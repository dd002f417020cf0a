"""Parquet, through the optional pyarrow."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dinocli.data.sources.image_set import COLUMNS
from dinocli.data.sources.places import PLACE_KEYS, Places
from dinocli.errors import optional_module
from dinocli.features.embedded import Embedded
from dinocli.features.files.content import Content, column_of, read_header

_KEY = b"dinocli"
_NUMBERS_IN_A_GROUP = 2**21


def arrow_fields(schema: Mapping[str, Any]) -> list[tuple[str, Any]]:
    arrow = optional_module("pyarrow", "Parquet")
    kinds: dict[Any, Any] = {str: arrow.string(), float: arrow.float64(), bool: arrow.bool_()}
    kinds |= {list[int]: arrow.list_(arrow.int64()), list[float]: arrow.list_(arrow.float64())}
    return [(name, kinds[kind]) for name, kind in schema.items()]


def arrow_columns(schema: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    def valid(value: Any) -> Any:
        return os.fsencode(value).decode("utf-8", "backslashreplace") if isinstance(value, str) else value

    return [[valid(row[name]) for row in rows] for name in schema]


def write(path: Path, content: Content) -> None:
    arrow, parquet = (optional_module(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    kind = arrow.float32()
    for size in reversed(content.shape):
        kind = arrow.list_(kind, size)
    schema = arrow.schema(
        [*arrow_fields(content.schema), ("embedding", kind)], {_KEY: json.dumps(content.header())}
    )
    records = content.records()
    with parquet.ParquetWriter(path, schema, use_dictionary=list(content.columns)) as writer:
        while group := list(islice(records, max(1, _NUMBERS_IN_A_GROUP // math.prod(content.shape)))):
            values = arrow.array(np.stack([vector for _, vector in group]).ravel())
            for size in reversed(content.shape):
                values = arrow.FixedSizeListArray.from_arrays(values, size)
            texts = arrow_columns(content.schema, [record for record, _ in group])
            writer.write_table(arrow.table([*texts, values], schema=schema))


def is_embedding_table(path: Path) -> bool:
    try:
        return "embedding" in optional_module("pyarrow.parquet", "Parquet").read_schema(path).names
    except ValueError:
        return False


def read(path: Path) -> Embedded:
    file = optional_module("pyarrow.parquet", "Parquet").ParquetFile(path)
    schema, rows = file.schema_arrow, file.metadata.num_rows
    header = read_header((schema.metadata or {}).get(_KEY), path)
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
    texts = file.read([name for name in ("path", *COLUMNS, *PLACE_KEYS) if name in schema.names]).to_pydict()
    labels, splits, groups = (column_of(texts.get(name), rows) for name in COLUMNS)
    return Embedded(vectors, texts["path"], labels, splits, groups, places=Places.of_columns(texts), **header)

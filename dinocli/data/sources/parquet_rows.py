"""The rows of a Parquet file of images, as Hugging Face writes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dinocli.data.sources.column_roles import column_roles
from dinocli.data.sources.columns import Columns
from dinocli.data.sources.image_set import COLUMNS, Findings
from dinocli.data.sources.shards import parquet_position
from dinocli.errors import UserError, optional_module, some

# CIFAR-100's fine_label stands beside a coarse_label, and the fine one is the set's task.
_LABELS_FIRST = ("label", "labels", "fine_label")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with optional_module("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
            yield file
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot read {path} as a Parquet file: {error}") from error


def _image_columns(file: Any) -> list[str]:
    leaves = {column.path for column in file.schema}
    return [
        field.name
        for field in file.schema_arrow
        if f"{field.name}.bytes" in leaves or str(field.type) in ("binary", "large_binary")
    ]


def has_images(path: str) -> bool:
    with _opened(path) as file:
        return bool(_image_columns(file))


def _image_column(file: Any, path: str, columns: Columns) -> str:
    names = _image_columns(file)
    if not names:
        raise UserError(f"{path} has no column of image bytes, as Hugging Face image data sets have.")
    place = columns.place("path", names, path)
    if place is None and len(names) > 1:
        raise UserError(f"{path} has several columns of images ({some(names)}). Choose with --path-column.")
    return names[place or 0]


def parquet_rows(path: str, columns: Columns, findings: Findings) -> Iterator[tuple[Any, ...]]:
    """Each row's position, label, split and group."""
    with _opened(path) as file:
        schema, pictures = file.schema_arrow, _image_columns(file)
        info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        # A class label is a number, which the file's metadata names; -1 is no label.
        classes = {
            name: dict(enumerate(feature["names"]))
            for name, feature in (info.get("features") or {}).items()
            if isinstance(feature, dict) and isinstance(feature.get("names"), list)
        }
        plain = [field.name for field in schema if not field.type.num_fields and field.name not in pictures]
        places = {role: columns.place(role, plain, path) for role in COLUMNS}
        used = {role: plain[at] for role, at in places.items() if at is not None}
        if not columns.label and used.get("label") != "label":
            named = [name for name in plain if name in classes and name != used.get("split")]
            first = [name for name in _LABELS_FIRST if name in named][:1] or named
            used |= {"label": first[0]} if len(first) == 1 else {}
            if len(named) > 1:
                taken = f"`{used['label']}` is" if "label" in used else "None is"
                findings.warnings.append(
                    f"There are several kinds of label ({some(named)}). {taken} used: see --label-column."
                )

        def texts(name: str) -> list[str]:
            values, names = file.read([name]).column(0).to_pylist(), classes.get(name)
            return [names.get(each, "") if names else "" if each is None else str(each) for each in values]

        header = [name for name in plain if name in used.values() or name not in classes]
        rows = list(zip(*map(texts, header), strict=True)) if header else [()] * file.metadata.num_rows
        named_places = {role: header.index(name) for role, name in used.items()}
        roles = column_roles("the Parquet files", header, lambda: rows, named_places, findings)
        column = schema.names.index(_image_column(file, path, columns))
        positions = [
            parquet_position(column, group, row)
            for group in range(file.num_row_groups)
            for row in range(file.metadata.row_group(group).num_rows)
        ]
        return ((position, *roles.read(cells)) for position, cells in zip(positions, rows, strict=True))

"""What the readers' pydantic schemas share, and how a fault in a file is worded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from xml.etree.ElementTree import ParseError

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dinocli.errors import UserError, first_line


def as_text(value: object) -> object:
    """The id or the label 1 is the same whether it is written 1, 1.0 or "1"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(as_text)]
Number = Annotated[float, Field(allow_inf_nan=False, gt=-1e15, lt=1e15)]
Whole = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Side = Annotated[int, Field(gt=0, lt=2**31)]


class Schema(BaseModel):
    model_config = ConfigDict(defer_build=True)  # most commands read no annotation


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    # Of a union's complaints, the one that got furthest is about what was meant.
    fault = max(error.errors(include_input=False)[:8], key=lambda each: len(each["loc"]))
    place = [str(part) for part in fault["loc"] if "[" not in str(part)]
    if fault["type"] == "missing" and place:
        return f"{'.'.join(place[:-1]) or 'it'} lacks {place[-1]!r}"
    message = fault["msg"][:1].lower() + fault["msg"][1:]
    return f"at {'.'.join(place)}, {message}" if place else message


@contextmanager
def parsing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OSError, RecursionError, ParseError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the annotations in {path}: {_cause(error).rstrip('.')}.") from error

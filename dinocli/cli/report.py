from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli.console import out, printable
from dinocli.errors import UserError


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder: finished, running or killed.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="Where to write it.", show_default="RUN/report.html"
        ),
    ] = None,
) -> None:
    """Write a run's verdict, curves and pictures as one HTML file."""
    from dinocli.pictures.report import write_report
    from dinocli.run.folder import RunFolder

    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so end the name {output} with .html.")
    out.print(printable(write_report(RunFolder(run), output)), soft_wrap=True)

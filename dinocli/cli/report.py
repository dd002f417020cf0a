from pathlib import Path
from typing import Annotated

import typer

from dinocli.cli import flags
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
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a run's verdict, curves and pictures as one HTML file."""
    from dinocli import files
    from dinocli.reports.page import report_page, write_report
    from dinocli.training.folder import RunFolder

    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, so end the name {output} with .html.")
    folder = RunFolder(run)
    if output is None:
        write_report(folder)
    else:
        with files.output("report", output, overwrite) as target:
            target.staged.write_text(report_page(folder), encoding="utf-8")
    out.print(printable(output or folder.report), soft_wrap=True)

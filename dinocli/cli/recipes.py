import sys
from typing import Annotated

import typer

from dinocli.cli.console import out
from dinocli.errors import UserError


def recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Print this recipe, to save and edit.")
    ] = None,
    resolved: Annotated[
        bool, typer.Option("--full", help="Print every key, with inherited values and defaults.")
    ] = False,
) -> None:
    """List the built-in recipes, or print one."""
    from rich.table import Table

    from dinocli.training.recipe.keys import FOLLOWING_KEYS, to_yaml
    from dinocli.training.recipe.recipe_files import builtin_recipes, load_recipe, portable_text

    if name is not None and not sys.stdout.isatty():  # a saved recipe is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if name is not None and resolved:
        recipe = load_recipe(name)
        sys.stdout.write(to_yaml(recipe, [key for key in FOLLOWING_KEYS if key not in recipe.given]))
        return
    if name is not None:
        sys.stdout.write(portable_text(name))
        return
    if resolved:
        raise UserError("--full prints one recipe. Give its NAME.")
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for builtin in builtin_recipes():
        table.add_row(builtin, load_recipe(builtin).description)
    out.print(table)

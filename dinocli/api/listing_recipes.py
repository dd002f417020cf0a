"""`recipes`, which needs no torch and so answers at once."""

from dinocli.errors import UserError
from dinocli.training.recipe.keys import FOLLOWING_KEYS, to_yaml
from dinocli.training.recipe.recipe_files import builtin_recipes, load_recipe, portable_text


def recipes(name: str | None = None, *, full: bool = False) -> dict[str, str] | str:
    """Each built-in recipe's description. With a `name`, that recipe's YAML."""
    if name is None:
        if full:
            raise UserError("--full prints one recipe. Give its NAME.")
        return {each: load_recipe(each).description for each in builtin_recipes()}
    if not full:
        return portable_text(name)
    recipe = load_recipe(name)
    return to_yaml(recipe, [key for key in FOLLOWING_KEYS if key not in recipe.given])

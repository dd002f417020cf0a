"""Rewrite the table of keys at the end of recipes.md from the schema."""

from pathlib import Path

from dinocli.training.recipe.keys import key_table

page = Path(__file__).with_name("recipes.md")
prose = page.read_text(encoding="utf-8").partition("| Key | Takes |")[0]
page.write_text(prose + key_table() + "\n", encoding="utf-8")

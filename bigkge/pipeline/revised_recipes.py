"""A run that format version 1's release began from a bundled recipe goes on under the same command."""

import logging

from bigkge.config import Overrides, read_config

log = logging.getLogger("bigkge")

REVISED = (
    *("complex-fb15k-237-quick", "pairre-fb15k-237", "hole-wn18", "rot3de-wn18rr", "rot3de-fb15k-237"),
    *("gcrot3de-wn18rr", "gcrot3de-fb15k-237", "transparse-fb15k", "transparse-wn11", "parame-fb15k-237"),
)
IDENTIFYING = ("data", "model.name", "model.network")  # which must still agree with the run


def without_revised_recipe(overrides: Overrides) -> Overrides:
    """The settings less those of a recipe that has changed since. What the user gave on top of it stays."""
    for name in (name for name in REVISED if name.split("-")[0] == overrides.get("model.name")):
        recipe = {key: value for key, value in read_config(name).items() if key not in IDENTIFYING}
        on_top = {key for key in recipe if overrides.get(key) != recipe[key]}
        # The recipe was given if all its keys are there, and most have its values.
        if recipe.keys() <= overrides.keys() and len(on_top) < len(recipe) / 2:
            log.info("The recipe %s has changed since this run began. The run keeps its own settings.", name)
            return {key: value for key, value in overrides.items() if key not in recipe or key in on_top}
    return overrides

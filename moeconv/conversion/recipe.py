"""The user's choices: which tensors get which format, rounded how, for which engine."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.errors import MoeconvError, require_version
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import ENGINES
from moeconv.numerics.formats import Format, all_formats, target_formats
from moeconv.numerics.rounding import ROUNDINGS
from moeconv.paths import typed_path
from moeconv.schema import data_files

RECIPE_VERSION = 1
SAME, UNQUANTIZED = "same", "bf16"
GROUPS = ("shared_experts", "attention", "dense")


@dataclass(frozen=True)
class Override:
    pattern: str  # a glob over module names; a module's parent matches too
    format: str


@dataclass(frozen=True)
class Recipe:
    origin: str = "The options"  # leads each error
    calibrated: bool = False  # whether there is text; like the origin, it is no key of a file
    version: int = RECIPE_VERSION
    description: str = ""
    format: str | None = None  # of the routed experts
    shared_experts: str | None = None
    attention: str | None = None
    dense: str | None = None
    keep_first_layers: int = 0
    keep_last_layers: int = 0
    overrides: tuple[Override, ...] = ()
    dialect: str | None = None
    engine: str | None = None
    rounding: str | None = None
    power_of_two_scales: bool | None = None  # None leaves it to the planner

    def settings(self) -> dict[str, Any]:
        """What differs from the defaults, as a recipe file would spell it."""
        default = Recipe(origin=self.origin, calibrated=self.calibrated, description=self.description)
        values = vars(self) | {"overrides": [vars(override) for override in self.overrides]}
        return {"version": self.version} | {key: values[key] for key in values if vars(self)[key] != vars(default)[key]}

    def as_toml(self) -> str:
        settings = self.settings()
        tables = [settings, *settings.pop("overrides", [])]
        return "\n[[overrides]]\n".join(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()) for table in tables
        )

    def format_named(self, name: str) -> Format | None:
        if name == UNQUANTIZED:
            return None
        fmt = target_formats()[str(self.format) if name == SAME else name]
        return all_formats()[fmt.calibrated] if self.calibrated and fmt.calibrated else fmt


def presets() -> dict[str, Recipe]:
    return {name: _read(path, f"The recipe {name}") for name, path in data_files("recipes").items()}


def load_recipe(recipe: str | Path | None, **flags: Any) -> Recipe:
    """A preset or a file, with the flags that are set laid over it."""
    if recipe is None:
        base = Recipe()
    elif (path := typed_path(recipe)).is_file() or path.suffix.lower() == ".toml" or len(path.parts) > 1:
        base = _read(path, str(recipe))
    else:
        base = presets()[schema.choose(str(recipe), presets(), "The recipe")]
    given = {key: value for key, value in flags.items() if value is not None}
    result = replace(base, **{key: _spelled(key, value, f"The {key}") for key, value in given.items()})
    if result.format is None:
        raise MoeconvError(f"Choose a format with --format or in the recipe: {', '.join(target_formats())}.")
    return result


def _read(path: Path, origin: str) -> Recipe:
    table = schema.lower_keys(schema.read_toml(path), origin)
    require_version(table.get("version", RECIPE_VERSION), RECIPE_VERSION, origin)
    recipe = replace(schema.build(Recipe, table, f"{origin}: ", hidden=("origin", "calibrated")), origin=origin)
    for key in ("keep_first_layers", "keep_last_layers"):
        if getattr(recipe, key) < 0:
            raise MoeconvError(f"{origin}: {key} is negative. Give a number of layers.")
    overrides = tuple(
        Override(each.pattern.strip(), _spelled("dense", each.format, f"{origin}: overrides[{at}].format"))
        for at, each in enumerate(recipe.overrides)
    )
    values = {key: _spelled(key, value, f"{origin}: {key}") for key, value in vars(recipe).items() if value is not None}
    return replace(replace(recipe, **values), overrides=overrides)


def _spelled(key: str, value: Any, what: str) -> Any:
    choices = {
        "format": [*target_formats()],
        "dialect": [*DIALECTS],
        "engine": [*ENGINES],
        "rounding": [*ROUNDINGS],
        **{group: [*target_formats(), SAME, UNQUANTIZED] for group in GROUPS},
    }
    return schema.choose(value, choices[key], what) if key in choices else value

"""The user's choices: which tensors get which format, how they are rounded, and for which engine."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.engines.registry import SERVING_ENGINES
from moeconv.errors import MoeconvError, require_version
from moeconv.models.dialects.registry import WRITTEN_DIALECTS
from moeconv.numerics.formats import Format, all_formats, target_formats
from moeconv.numerics.rounding import ROUNDINGS
from moeconv.paths import typed_path

RECIPE_VERSION = 1
# These two may stand in place of a format's name for any group but the routed experts.
SAME = "same"
UNQUANTIZED = "bf16"
KV_CACHES = ("fp8", UNQUANTIZED)
_OTHER_GROUPS = ("shared_experts", "attention", "dense")
# The fields of `Recipe` that are no keys of a recipe's file.
_NOT_KEYS = ("origin", "calibrated")


@dataclass(frozen=True)
class Override:
    pattern: str  # a glob over the names of modules, or of their parents
    format: str


@dataclass(frozen=True)
class Recipe:
    """docs/recipes.md explains each key."""

    origin: str = "The options"  # where the recipe came from, to begin each error with
    calibrated: bool = False  # whether there is text to calibrate on
    version: int = RECIPE_VERSION
    description: str = ""
    format: str | None = None  # of the routed experts
    group_size: int | None = None  # for the formats that come in several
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
    kv_cache: str | None = None  # None carries the source's over

    def settings(self) -> dict[str, Any]:
        """The version, and the keys that decide the output and differ from their defaults."""
        settings: dict[str, Any] = {"version": self.version}
        for key in fields(self):
            value = getattr(self, key.name)
            if key.name not in (*_NOT_KEYS, "description") and value != key.default:
                settings[key.name] = value
        if self.overrides:
            settings["overrides"] = [asdict(override) for override in self.overrides]
        return settings

    def as_toml(self) -> str:
        settings = self.settings()
        # Users edit this file, so each override is a table of its own, however short it is.
        overrides = ["[[overrides]]\n" + schema.to_toml(override) for override in settings.pop("overrides", [])]
        return "\n".join([schema.to_toml(settings), *overrides])

    def format_named(self, name: str) -> Format | None:
        """The format that a name in this recipe stands for. None means unquantized."""
        if name == UNQUANTIZED:
            return None
        fmt = target_formats()[str(self.format) if name == SAME else name]
        if self.group_size is not None and fmt.takes_group_size:
            fmt = all_formats()[fmt.group_variants[self.group_size]]
        if self.calibrated and fmt.calibrated:
            return all_formats()[fmt.calibrated]
        return fmt

    @property
    def label(self) -> str:
        """The routed experts' format with its group size, as the default output folder is named."""
        fmt = replace(self, calibrated=False).format_named(SAME)
        return fmt.name if fmt else UNQUANTIZED


def presets() -> dict[str, Recipe]:
    """The recipes that ship with moeconv, by name."""
    return {name: _read(path, f"The recipe {name}") for name, path in schema.data_files("recipes").items()}


def load_recipe(recipe: str | Path | None, **flags: Any) -> Recipe:
    """Read a preset or a file, if one is given, and let the flags that are not None replace its keys."""
    result = _preset_or_file(recipe) if recipe is not None else Recipe()
    for key, value in flags.items():
        if value is not None:
            result = replace(result, **{key: _chosen_value(key, value, f"The {key}")})
    if result.format is None:
        raise MoeconvError(f"Choose a format with --format or in the recipe: {', '.join(target_formats())}.")
    _check_group_size(result)
    return result


def _check_group_size(recipe: Recipe) -> None:
    """The size must be a choice of each format that has one, or else be the size that the routed experts have."""
    size = recipe.group_size
    if size is None:
        return
    formats = target_formats()
    names = [recipe.format, *(getattr(recipe, group) for group in _OTHER_GROUPS)]
    names += [override.format for override in recipe.overrides]
    resizable = [formats[name] for name in names if name in formats and formats[name].takes_group_size]
    for fmt in resizable:
        if size not in fmt.group_variants:
            sizes = ", ".join(map(str, sorted(fmt.group_variants)))
            raise MoeconvError(f"{recipe.origin}: {fmt.name} has no group size of {size!r}. Choose from: {sizes}.")
    main = formats[str(recipe.format)]
    if not resizable and (not size or main.coding.block != (1, size)):
        suitable = ", ".join(name for name, fmt in formats.items() if fmt.takes_group_size)
        raise MoeconvError(
            f"{recipe.origin}: the group size is an option of {suitable}, and that of {main.name} is fixed. "
            "Leave it out."
        )


def _preset_or_file(recipe: str | Path) -> Recipe:
    path = typed_path(recipe)
    if path.is_file() or path.suffix.lower() == ".toml" or len(path.parts) > 1:
        return _read(path, str(recipe))
    known = presets()
    return known[schema.choose(str(recipe), known, "The recipe")]


def _read(path: Path, origin: str) -> Recipe:
    table = schema.lower_keys(schema.read_toml(path), origin)
    require_version(table.get("version", RECIPE_VERSION), RECIPE_VERSION, origin)
    recipe = schema.build(Recipe, table, f"{origin}: ", hidden=_NOT_KEYS)
    for key in ("keep_first_layers", "keep_last_layers"):
        if getattr(recipe, key) < 0:
            raise MoeconvError(f"{origin}: {key} is negative. Give a number of layers.")

    values = {}
    for key in _choices():
        if getattr(recipe, key) is not None:
            values[key] = _chosen_value(key, getattr(recipe, key), f"{origin}: {key}")
    overrides = []
    for index, override in enumerate(recipe.overrides):
        format_name = schema.choose(override.format, _group_formats(), f"{origin}: overrides[{index}].format")
        overrides.append(Override(override.pattern.strip(), format_name))
    return replace(recipe, **values, origin=origin, overrides=tuple(overrides))


def _chosen_value(key: str, value: Any, what: str) -> Any:
    """For a key with choices, the choice that the user typed in any letter case. Other values stay as they are."""
    choices = _choices().get(key)
    return value if choices is None else schema.choose(value, choices, what)


def _choices() -> dict[str, list[str]]:
    choices = {"format": list(target_formats()), "kv_cache": list(KV_CACHES)}
    choices |= dict.fromkeys(_OTHER_GROUPS, _group_formats())
    return choices | {"dialect": WRITTEN_DIALECTS, "engine": list(SERVING_ENGINES), "rounding": list(ROUNDINGS)}


def _group_formats() -> list[str]:
    return [*target_formats(), SAME, UNQUANTIZED]

"""Finds a checkpoint's family among the files of `known/`, or in a file that the user supplies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from moeconv import schema
from moeconv.errors import MoeconvError, require_version
from moeconv.models.families import version_1
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD, Family
from moeconv.paths import typed_path

FAMILY_FILE_VERSION = 1
KNOWN = Path(__file__).with_name("known")

Table = dict[str, Any]


def family_of(config: ModelConfig, family_file: Path | None = None) -> Family:
    """The family whose name or alias is the config's `model_type`. Without a file, an unknown one is `STANDARD`."""
    if family_file is None:
        name = _matching_name(config, {name: table.get("aliases", []) for name, table in _known_tables().items()})
        return STANDARD if name is None else _known_family(name)
    families = _families_in_file(typed_path(family_file))
    name = _matching_name(config, {name: family.aliases for name, family in families.items()})
    if name is None:
        wanted = config.model_types[0] if config.model_types else "the model_type"
        raise MoeconvError(f"{family_file} has no table [{wanted}]. Name the table after config.json's model_type.")
    return families[name]


def known_families() -> dict[str, Family]:
    return {name: _known_family(name) for name in _known_tables()}


def is_built_in(family: Family) -> bool:
    return not family.is_from_user and family.name in _known_tables()


def family_from_record(record: Table, where: str) -> Family:
    """The family that a packed checkpoint recorded. `where` leads each error."""
    if record == version_1.family_record(STANDARD):
        return STANDARD
    family = _build(version_1.upgraded(record, {}, where), where)
    if is_built_in(family):  # a record has no outline
        return replace(family, outline=_known_family(family.name).outline)
    return family


def _matching_name(config: ModelConfig, aliases: Mapping[str, Sequence[str]]) -> str | None:
    for model_type in config.model_types:
        for name, others in aliases.items():
            if model_type.lower() in map(str.lower, (name, *others)):
                return name
    return None


@cache
def _known_family(name: str) -> Family:
    return _build(_resolved(_known_tables(), name), f"{KNOWN / name}.toml: ")


@cache
def _known_tables() -> dict[str, Table]:
    return {path.stem: schema.read_toml(path) for path in sorted(KNOWN.glob("*.toml"))}


def _families_in_file(path: Path) -> dict[str, Family]:
    tables = schema.lower_keys(schema.read_toml(path), f"{path}: ")
    require_version(tables.pop("version", FAMILY_FILE_VERSION), FAMILY_FILE_VERSION, path)
    known = _known_tables()
    parents = {name: schema.inherit(known, name) for name in known}
    families = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise MoeconvError(f"{path}: {name} stands outside a table. Put it under [<model_type>].")
        where = f"{path}: {name}."
        own = schema.lower_keys(table, where)
        inherited = {}
        if "extends" in own:
            parent = schema.choose(str(own.pop("extends")), parents, f"{name}.extends:")
            inherited = parents[parent] if parent == name else _without_claims(parents[parent])
        merged = version_1.upgraded(own, inherited, where)
        families[name] = _build(merged | {"name": name, "aliases": own.get("aliases", []), "is_from_user": True}, where)
    return families


def _without_claims(parent: Table) -> Table:
    """That an engine loads one family says nothing of another that resembles it. The engine's limits are kept."""
    engines = {}
    for engine, rule in parent.get("engines", {}).items():
        engines[engine] = {key: value for key, value in rule.items() if (key, value) != ("loads", True)}
    return parent | {"engines": engines}


def _resolved(tables: dict[str, Table], name: str) -> Table:
    """A table with the keys of the one that it extends. Aliases are not inherited."""
    return schema.inherit(tables, name) | {"name": name, "aliases": tables[name].get("aliases", [])}


def _build(table: Table, where: str) -> Family:
    return schema.build(Family, table, where)

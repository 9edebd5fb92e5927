"""Picks a dialect in which the wanted formats load, or says why there is none."""

from dataclasses import dataclass

from moeconv.engines.registry import ENGINE_NAMES
from moeconv.errors import MoeconvError
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import StorageScheme, schemes_of
from moeconv.models.families.family import Family
from moeconv.models.fused_modules import FusedModules
from moeconv.numerics.formats import Format, target_formats


@dataclass(frozen=True)
class Choice:
    dialect: str
    schemes: dict[Format, StorageScheme]
    engines: list[str]


@dataclass(frozen=True)
class Scope:
    """What is quantized."""

    all_experts: bool = True
    linears: bool = False


def scope_of(units: list[FusedModules]) -> Scope:
    all_experts = all(unit.format for unit in units if unit.group == "format")
    return Scope(all_experts, any(unit.format for unit in units if unit.group != "format"))


def choose_dialect(
    formats: list[Format], family: Family, dialect: str | None, engine: str | None, scope: Scope
) -> Choice:
    options = _options(formats, family, scope)
    for option in options:
        if dialect in (None, option.dialect) and engine in (None, *option.engines):
            return option

    what = " with ".join(fmt.name for fmt in formats)
    if not options:
        raise MoeconvError(f"No engine loads {what} for {family.name} in any dialect. {_remedy(formats, family)}")
    reader = f"{ENGINE_NAMES[engine]} does not load" if engine else "No engine loads"
    spoken = f" in the {dialect} dialect" if dialect else ""
    if better := [option for option in options if engine in (None, *option.engines)]:
        raise MoeconvError(f"{reader} {what}{spoken} for {family.name}. Use --dialect {better[0].dialect}.")
    others = dict.fromkeys(ENGINE_NAMES[name] for option in options for name in option.engines)
    usable = [
        name
        for name, fmt in target_formats().items()
        if any(engine in option.engines for option in _options([fmt], family, Scope()))
    ]
    remedy = f", or choose one of: {', '.join(usable)}" if usable else ""
    raise MoeconvError(
        f"{reader} {what} for {family.name} in any dialect. Serve it with {' or '.join(others)}{remedy}."
    )


def _options(formats: list[Format], family: Family, scope: Scope) -> list[Choice]:
    def usable(fmt: Format) -> list[StorageScheme]:
        return [
            scheme
            for scheme in schemes_of(fmt)
            if not scheme.read_only
            and scheme.stacked == family.stays_stacked
            and (scheme.reads_skip_list or scope == Scope())
            and (scheme.linears or not scope.linears)
        ]

    options, mixed = [], len(formats) > 1
    for first in usable(formats[0]):
        schemes = {formats[0]: first}
        for fmt in formats[1:]:
            if found := next((each for each in usable(fmt) if each.dialect == first.dialect), None):
                schemes[fmt] = found
        if len(schemes) < len(formats) or (mixed and not DIALECTS[first.dialect].mixes_formats):
            continue
        loading = [each.loads_in(family, mixed) for each in schemes.values()]
        engines = [engine for engine in loading[0] if all(engine in each for each in loading)]
        if engines:
            options.append(Choice(first.dialect, schemes, engines))
    return options


def _remedy(formats: list[Format], family: Family) -> str:
    if family.stays_stacked:
        usable = [name for name, fmt in target_formats().items() if _options([fmt], family, Scope())]
        return f"It loads only as {' or '.join(usable)}, with all its experts quantized and nothing else."
    return "Use fewer formats; docs/recipes.md lists the mixes that load."

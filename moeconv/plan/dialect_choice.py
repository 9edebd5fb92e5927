"""Picks a dialect in which the wanted formats load, or says why there is none."""

from dataclasses import dataclass

from moeconv.dialects.registry import DIALECTS
from moeconv.dialects.spelling import Spelling, spellings_of
from moeconv.errors import MoeconvError
from moeconv.families.family import Family
from moeconv.numerics.formats import Format, target_formats
from moeconv.plan.selection import Unit

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM", "transformers": "transformers"}


@dataclass(frozen=True)
class Choice:
    dialect: str
    spellings: dict[Format, Spelling]
    engines: list[str]


@dataclass(frozen=True)
class Scope:
    """What is quantized."""

    all_experts: bool = True
    linears: bool = False


def scope_of(units: list[Unit]) -> Scope:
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
    def usable(fmt: Format) -> list[Spelling]:
        return [
            spelling
            for spelling in spellings_of(fmt)
            if not spelling.read_only
            and spelling.stacked == family.stays_stacked
            and (spelling.reads_skip_list or scope == Scope())
            and (spelling.linears or not scope.linears)
        ]

    options, mixed = [], len(formats) > 1
    for first in usable(formats[0]):
        spellings = {formats[0]: first}
        for fmt in formats[1:]:
            if found := next((each for each in usable(fmt) if each.dialect == first.dialect), None):
                spellings[fmt] = found
        if len(spellings) < len(formats) or (mixed and not DIALECTS[first.dialect].mixes_formats):
            continue
        loading = [each.loads_in(family, mixed) for each in spellings.values()]
        engines = [engine for engine in loading[0] if all(engine in each for each in loading)]
        if engines:
            options.append(Choice(first.dialect, spellings, engines))
    return options


def _remedy(formats: list[Format], family: Family) -> str:
    if family.stays_stacked:
        usable = [name for name, fmt in target_formats().items() if _options([fmt], family, Scope())]
        return f"It loads only as {' or '.join(usable)}, with all its experts quantized and nothing else."
    return "Use fewer formats; docs/recipes.md lists the mixes that load."

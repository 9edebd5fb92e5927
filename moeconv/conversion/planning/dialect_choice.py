"""Chooses a dialect in which the wanted formats load, or explains why there is none."""

from dataclasses import dataclass

from moeconv.conversion.planning.selection import Assignment
from moeconv.engines.obstacles import verdict_on_experts, why_experts_are_refused
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES, SERVING_ENGINES
from moeconv.engines.rules import Verdict
from moeconv.errors import MoeconvError
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import StorageScheme, own_stack_schemes, schemes_in, schemes_of
from moeconv.models.families.family import Family
from moeconv.numerics.formats import Format, target_formats


@dataclass(frozen=True)
class DialectChoice:
    dialect: str
    schemes: dict[Format, StorageScheme]  # the routed experts' main format is first
    engines: list[str]  # those that are not known to refuse the result
    unknown_engines: list[str]  # those among them that are not known to load it either

    @property
    def main_scheme(self) -> StorageScheme:
        return next(iter(self.schemes.values()))


@dataclass(frozen=True)
class Scope:
    """What is quantized. Some schemes can declare only the default: all routed experts, and nothing else."""

    all_experts: bool = True
    linears: bool = False
    any_experts: bool = True

    @classmethod
    def of(cls, assignments: list[Assignment]) -> "Scope":
        return cls(
            all_experts=all(assignment.format for assignment in assignments if assignment.fused.is_routed),
            linears=any(assignment.format for assignment in assignments if not assignment.fused.is_routed),
            any_experts=any(assignment.format for assignment in assignments if assignment.fused.is_routed),
        )


def choose_dialect(
    formats: list[Format], family: Family, dialect: str | None, engine: str | None, scope: Scope
) -> DialectChoice:
    """Of the schemes that suit the `dialect` and the `engine`, the first that the most default targets take."""
    choices = _possible_choices(formats, family, scope, dialect, engine)
    suit_engine = [choice for choice in choices if engine is None or engine in choice.engines]
    for choice in suit_engine:
        if dialect in (None, choice.dialect):
            return choice

    wanted = " with ".join(fmt.name for fmt in formats)
    if dialect and DIALECTS[dialect].only_on_request:
        _require_written_in(dialect, formats)
    causes = _causes(formats[0], family, engine if choices else None)
    if not choices:
        remedy = _remedy(family, is_format_to_blame=bool(causes) or not _possible_choices(formats[:1], family, Scope()))
        raise MoeconvError(f"No engine loads {wanted} for {family.name} in any dialect. {causes}{remedy}")
    subject = f"{ENGINES[engine].title} does not load" if engine else "No engine loads"
    if suit_engine:
        raise MoeconvError(
            f"{subject} {wanted} in the {dialect} dialect for {family.name}. Use --dialect {suit_engine[0].dialect}."
        )
    if engine and not usable_formats(family, engine):
        why = ENGINES[engine].family_rule(family).why_refused
        raise MoeconvError(f"{subject} {family.name} in any form that moeconv writes{why}. Leave out --engine.")
    other_engines = dict.fromkeys(ENGINES[name].title for choice in choices for name in choice.engines)
    remedy = f"Serve it with {' or '.join(other_engines)}"
    if usable := usable_formats(family, engine):
        remedy += f", or choose one of: {', '.join(usable)}"
    raise MoeconvError(f"{subject} {wanted} for {family.name} in any dialect. {causes}{remedy}.")


def _require_written_in(dialect: str, formats: list[Format]) -> None:
    """The engines load more formats in such a dialect than moeconv writes."""
    written = [scheme.format_name for scheme in schemes_in(dialect) if not scheme.read_only]
    if others := [fmt.name for fmt in formats if fmt.name not in written]:
        raise MoeconvError(
            f"moeconv writes only {' and '.join(written)} in the {dialect} dialect, and not {others[0]}. "
            "Choose another format or another dialect."
        )


def _causes(fmt: Format, family: Family, engine: str | None) -> str:
    """A sentence for each target that has an obstacle to such routed experts, with a space after it."""
    sentences = []
    for name in [engine] if engine else DEFAULT_TARGETS:
        for scheme in _writable_schemes(fmt, family, Scope())[:1]:
            if reason := why_experts_are_refused(ENGINES[name], family, scheme):
                sentences.append(f"{ENGINES[name].title} {reason}. ")
    return "".join(sentences)


def _possible_choices(
    formats: list[Format], family: Family, scope: Scope, named_dialect: str | None = None, engine: str | None = None
) -> list[DialectChoice]:
    main, *others = formats
    mixed = bool(others)
    choices = []
    for main_scheme in _writable_schemes(main, family, scope):
        dialect = main_scheme.dialect
        if DIALECTS[dialect].only_on_request and dialect != named_dialect:
            continue
        schemes = {main: main_scheme}
        for fmt in others:
            in_dialect = [scheme for scheme in _writable_schemes(fmt, family, scope) if scheme.dialect == dialect]
            if in_dialect:
                schemes[fmt] = in_dialect[0]
        if len(schemes) < len(formats) or (mixed and not DIALECTS[dialect].mixes_formats):
            continue
        # Nobody is pointed to a further engine for a scheme of which nothing at all is known there.
        candidates = [name for name in SERVING_ENGINES if name in (*DEFAULT_TARGETS, engine, *main_scheme.engines)]
        verdicts = {name: _verdict(name, family, list(schemes.values()), scope) for name in candidates}
        engines = [name for name, verdict in verdicts.items() if verdict is not Verdict.REFUSES]
        unknown = [name for name, verdict in verdicts.items() if verdict is Verdict.UNKNOWN]
        if engines:
            choices.append(DialectChoice(dialect, schemes, engines, unknown))
    # An engine of which nothing is known must not decide for a dialect that a default target refuses.
    return sorted(choices, key=lambda choice: -len(set(choice.engines) & set(DEFAULT_TARGETS)))


def _verdict(name: str, family: Family, schemes: list[StorageScheme], scope: Scope) -> Verdict:
    """The routed experts' main scheme is first."""
    engine = ENGINES[name]
    verdict = engine.judge(family, schemes, len(schemes) > 1)
    return Verdict.worst([verdict, verdict_on_experts(engine, family, schemes[0])]) if scope.any_experts else verdict


def usable_formats(family: Family, engine: str | None) -> list[str]:
    """Those in which this engine, or any, is not known to refuse the routed experts."""
    usable = []
    for name, fmt in target_formats().items():
        if any(engine is None or engine in choice.engines for choice in _possible_choices([fmt], family, Scope())):
            usable.append(name)
    return usable


def _writable_schemes(fmt: Format, family: Family, scope: Scope) -> list[StorageScheme]:
    return [
        scheme
        for scheme in schemes_of(fmt)
        if scheme.is_written_for(family)
        and (scheme.reads_skip_list or scope == Scope())
        and (scheme.linears or not scope.linears)
    ]


def _remedy(family: Family, is_format_to_blame: bool) -> str:
    """If the routed experts' format is not to blame, the mix is."""
    usable = usable_formats(family, None)
    either = " or ".join(usable)
    if own_stack_schemes(family.name):
        return f"Of what moeconv writes, it loads only as {either}, with nothing but routed experts quantized."
    if family.stays_stacked:
        return f"It loads only as {either}, with all its experts quantized and nothing else."
    if is_format_to_blame:
        return f"Choose one of: {', '.join(usable)}."
    return "Use fewer formats; docs/recipes.md lists the mixes that load."

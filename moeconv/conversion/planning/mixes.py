"""Finds a way to change a model's routed experts while its other quantized weights keep their format."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from moeconv.conversion.planning.configs import configs_with_experts
from moeconv.conversion.planning.dialect_choice import DialectChoice
from moeconv.conversion.planning.plan import Plan, assemble, with_copies
from moeconv.conversion.planning.selection import Assignment
from moeconv.conversion.planning.serving import Serving, engines_that_fuse_shared_experts, plan_serving
from moeconv.conversion.planning.targets import chunked_weights
from moeconv.conversion.planning.work import Work
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES, SERVING_ENGINES
from moeconv.engines.rules import Verdict
from moeconv.models.dialects.native import Native, takes_experts
from moeconv.models.dialects.registry import DIALECTS
from moeconv.models.dialects.scheme import StorageScheme, schemes_of
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.model import Model
from moeconv.numerics.formats import Format, all_formats


@dataclass(frozen=True)
class InPlace:
    """The source's own config, with other experts. Every other tensor is copied."""

    choice: DialectChoice  # its main scheme is the experts'
    mtp_experts: StorageScheme


def quantized_linears(model: Model) -> list[StoredWeight]:
    """The quantized weights that are neither routed experts nor lookup tables."""
    if model.quantization is None:
        return []
    routed = {
        name for layer in model.layers for mlp in layer.mlps if mlp.role == "routed" for name in mlp.all_weights()
    }
    quantized = (weight for weight in model.weights.values() if weight.scheme and not weight.is_table)
    return [weight for weight in quantized if weight.name not in routed]


def ways_in_place(model: Model, fmt: Format) -> Iterator[InPlace]:
    """The ways to put experts of this format under the source's config that some engine may load, the best first."""
    quantization = model.quantization
    stored = [model.stored(mlp).scheme for layer, mlp in model.routed if not layer.is_mtp]
    if quantization is None or quantization.dialect.name != Native.name or None in stored:
        return
    kept = list(dict.fromkeys(weight.scheme for weight in quantized_linears(model) if weight.scheme))
    # The scheme in which the config has its linears. Where several fit it, the one that they are stored in counts.
    plain = [scheme for scheme in (*kept, *quantization.schemes) if not takes_experts(scheme) and not scheme.chunked]
    if not plain:
        return
    for experts in _expert_schemes(model, fmt, plain[0], stored[0]):
        mtp_experts: StorageScheme | None = experts
        if experts.mtp_format:
            mtp_experts = next(_expert_schemes(model, all_formats()[experts.mtp_format], plain[0], None), None)
        choice = _judged(model, {fmt: experts}, [experts, *kept], mixed=False)
        if takes_experts(experts) and not experts.families:
            choice = _without_fusing_engines(model, choice)
        if mtp_experts and choice.engines:
            yield InPlace(choice, mtp_experts)


def assemble_in_place(
    model: Model,
    works: list[Work],
    way: InPlace,
    serving: Serving,
    max_shard_size: int | str | None,
) -> Plan:
    """The plan that does these works on the experts, and copies every other tensor."""
    main = way.choice.main_scheme
    plan = assemble(
        model,
        with_copies(model.checkpoint, works),
        configs_with_experts(model, main),
        max_shard_size,
        serving.warnings,
        format=main.format_name,
        dialect=main.dialect,
    )
    return replace(plan, serve_flags=serving.flags)


def serving_in_place(model: Model, changed: list[Assignment], way: InPlace, engine: str | None) -> Serving:
    if engine or not chunked_weights(model):
        return plan_serving(model, changed, way.choice, engine)
    # No other output is possible, so the usual advice to name the engine cannot help.
    serving = plan_serving(model, changed, way.choice, way.choice.engines[0])
    for name in DEFAULT_TARGETS:
        if name not in way.choice.engines:
            serving.warnings.append(f"{ENGINES[name].title} does not load this model with experts in this format.")
    return serving


def mixed_choice(model: Model, choice: DialectChoice, kept: Collection[StoredWeight]) -> DialectChoice | None:
    """The choice, with a scheme of its dialect for the format of each of these weights. None if there is none."""
    schemes = dict(choice.schemes)
    engines = set(choice.engines)
    for stored in dict.fromkeys(weight.scheme for weight in kept if weight.scheme):
        if stored.format in schemes:
            continue
        candidates = [
            scheme
            for scheme in schemes_of(stored.format)
            if scheme.dialect == choice.dialect and scheme.suits(model.family.name) and scheme.kept_for
        ]
        if not candidates or not DIALECTS[choice.dialect].mixes_formats:
            return None
        # A family's loaders know the names of its release.
        schemes[stored.format] = max(candidates, key=lambda scheme: scheme.suffixes == stored.suffixes)
        engines &= set(schemes[stored.format].kept_for)
    # The rules of a release's own scheme are about such a mix already.
    mixed = len(schemes) > 1 and not any(scheme.read_only for scheme in schemes.values())
    if mixed:  # the config would name modules as the checkpoint does
        engines = {name for name in engines if not ENGINES[name].family_rule(model.family).renames}
    return _only_for(_judged(model, schemes, schemes.values(), mixed), engines)


def serves_as_widely(choice: DialectChoice, usual: DialectChoice | None, engine: str | None) -> bool:
    """Whether the choice is no worse than the usual one for the named engine, or else for any default target."""
    if usual is None:
        return engine is None or engine in choice.engines
    targets = [engine] if engine else [name for name in usual.engines if ENGINES[name].is_default_target]
    newly_unknown = set(choice.unknown_engines) - set(usual.unknown_engines)
    return bool(choice.engines) and all(name in choice.engines and name not in newly_unknown for name in targets)


def _expert_schemes(
    model: Model, fmt: Format, linears: StorageScheme, stored: StorageScheme | None
) -> Iterator[StorageScheme]:
    """The source's own scheme comes first, and then its family's."""
    if stored and stored.format == fmt:
        yield stored
    if linears.format == fmt:
        yield linears
    others = [scheme for scheme in schemes_of(fmt) if linears.format_name in scheme.beside]
    own = [scheme for scheme in others if model.family.name in scheme.families]
    yield from own or [scheme for scheme in others if not scheme.families]


def _judged(
    model: Model, schemes: dict[Format, StorageScheme], present: Collection[StorageScheme], mixed: bool
) -> DialectChoice:
    verdicts = {name: ENGINES[name].judge(model.family, present, mixed) for name in SERVING_ENGINES}
    engines = [name for name, verdict in verdicts.items() if verdict is not Verdict.REFUSES]
    unknown = [name for name, verdict in verdicts.items() if verdict is Verdict.UNKNOWN]
    return DialectChoice(next(iter(schemes.values())).dialect, schemes, engines, unknown)


def _without_fusing_engines(model: Model, choice: DialectChoice) -> DialectChoice:
    """Such an engine would load the shared expert, in the linears' format, into a slot of the routed experts'."""
    fusing = {engine.name for engine in engines_that_fuse_shared_experts(model, choice.engines, choice.main_scheme)}
    return _only_for(choice, set(choice.engines) - fusing)


def _only_for(choice: DialectChoice, names: set[str]) -> DialectChoice:
    engines = [name for name in choice.engines if name in names]
    unknown = [name for name in choice.unknown_engines if name in names]
    return DialectChoice(choice.dialect, choice.schemes, engines, unknown)

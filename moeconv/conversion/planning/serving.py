"""What the user has to know to serve a planned output."""

from dataclasses import dataclass

from moeconv.conversion.planning.dialect_choice import DialectChoice, usable_formats
from moeconv.conversion.planning.selection import Assignment, routed_formats
from moeconv.engines.engine import Engine
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.model import Model
from moeconv.numerics.formats import target_formats


@dataclass(frozen=True)
class Serving:
    flags: dict[str, list[str]]  # by engine that may load the output
    warnings: list[str]


def plan_serving(model: Model, assignments: list[Assignment], choice: DialectChoice, engine: str | None) -> Serving:
    """`engine` is the one that the user named, if any."""
    serving = Serving({name: [] for name in choice.engines}, [])
    _keep_shared_experts_apart(model, assignments, serving)
    for name in DEFAULT_TARGETS:
        if engine is None and name not in choice.engines:
            serving.warnings.append(_refusal(model, ENGINES[name], choice.main_scheme))
    for name in choice.engines:
        rules = [ENGINES[name].scheme_rule(scheme) for scheme in choice.schemes.values()]
        serving.warnings.extend(f"{ENGINES[name].title} {rule.caveat}." for rule in rules if rule.caveat)
    if choice.unknown_engines:
        titles = " or ".join(ENGINES[name].title for name in choice.unknown_engines)
        serving.warnings.append(
            f"moeconv does not know whether this output loads in {titles}. Try it before you rely on it."
        )
    return serving


def _keep_shared_experts_apart(model: Model, assignments: list[Assignment], serving: Serving) -> None:
    routed = routed_formats(assignments)
    shared_experts = [assignment for assignment in assignments if assignment.fused.group == "shared_experts"]
    formats_differ = any(shared.format != routed.get(shared.fused.layer.name) for shared in shared_experts)
    for name, flags in serving.flags.items():
        engine = ENGINES[name]
        rule = engine.family_rule(model.family)
        if engine.no_fusion_flag is None:
            continue
        if formats_differ and rule.fuses_shared_expert(model.config):
            flags.append(engine.no_fusion_flag)
            serving.warnings.append(
                f"{engine.title} fuses this model's shared expert with the routed ones, and their formats differ. "
                f"Serve it there with {engine.no_fusion_flag}, or its answers will be wrong."
            )
        elif rule.loads is None and (formats_differ or _leaves_a_shared_tensor(model, assignments)):
            flags.append(engine.no_fusion_flag)
            serving.warnings.append(
                f"{engine.title} fuses some models' shared experts with the routed ones, which is wrong when their "
                f"formats differ. To be safe, serve it there with {engine.no_fusion_flag}."
            )


def _leaves_a_shared_tensor(model: Model, assignments: list[Assignment]) -> bool:
    """Goes by names alone, because an unknown family's table does not say where its shared expert is."""
    quantized = {name for assignment in assignments if assignment.format for name in assignment.fused.weights}
    return any("share" in name and name not in quantized for name in model.weights)


def _refusal(model: Model, engine: Engine, scheme: StorageScheme) -> str:
    """Says what can be done about an engine that does not load the output."""
    usable = usable_formats(model.family, engine.name)
    if not usable:
        why = engine.family_rule(model.family).why_refused
        return f"{engine.title} loads this model in no form that moeconv writes{why}."
    remedy = f"convert with --engine {engine.name}"
    if scheme.format_name in target_formats() and scheme.format_name not in usable:
        remedy += f" and one of these formats: {', '.join(usable)}"
    return f"{engine.title} does not load this output. To serve it there, {remedy}."


def engines_that_fuse_shared_experts(model: Model, names: list[str]) -> list[Engine]:
    """Those of these engines that load this model's shared expert into a routed expert's slot."""
    engines = [ENGINES[name] for name in names]
    return [engine for engine in engines if engine.family_rule(model.family).fuses_shared_expert(model.config)]


def engines_that_build_mtp_unquantized(schemes: list[StorageScheme]) -> str:
    """Their titles, for a message. The text is empty if there are none."""
    titles = [
        engine.title
        for engine in ENGINES.values()
        if any(engine.scheme_rule(scheme).builds_mtp_unquantized for scheme in schemes)
    ]
    return " and ".join(titles)

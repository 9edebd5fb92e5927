"""What the user has to know to serve a planned output."""

from collections.abc import Iterator
from dataclasses import dataclass

from moeconv.conversion.planning.dialect_choice import DialectChoice, usable_formats
from moeconv.conversion.planning.selection import Assignment, routed_formats
from moeconv.engines.engine import Engine
from moeconv.engines.obstacles import Obstacle, find_obstacles, needed_flags, why_experts_are_refused
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.rules import Verdict
from moeconv.engines.shared_experts import spares_shared_expert
from moeconv.engines.uses import Use, uses_in
from moeconv.errors import MoeconvError
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.model import Model
from moeconv.numerics.formats import target_formats


@dataclass(frozen=True)
class Serving:
    flags: dict[str, list[str]]  # by engine that may load the output
    warnings: list[str]


def plan_serving(model: Model, assignments: list[Assignment], choice: DialectChoice, engine: str | None) -> Serving:
    """`engine` is the one that the user named, if any. Raises `MoeconvError` if it, or every engine, is left out."""
    serving = Serving({}, [])
    uses = _planned_uses(model, assignments, choice)
    refusals = {}
    unknown = []
    for name in choice.engines:
        obstacles = find_obstacles(ENGINES[name], model.family, uses)
        everywhere = [obstacle for obstacle in obstacles if obstacle.holds_on(None)]
        if refusal := next((obstacle for obstacle in everywhere if obstacle.verdict is Verdict.REFUSES), None):
            refusals[name] = _describe(ENGINES[name], refusal)
            continue
        serving.flags[name] = needed_flags(everywhere)
        serving.warnings.extend(_warnings(ENGINES[name], obstacles))
        if name in choice.unknown_engines or any(obstacle.verdict is Verdict.UNKNOWN for obstacle in everywhere):
            unknown.append(name)
    if engine in refusals or (refusals and not serving.flags):
        reasons = " ".join(reason for name, reason in refusals.items() if engine in (None, name))
        raise MoeconvError(f"{reasons} Choose another format for those weights, or another engine.")

    _keep_shared_experts_apart(model, assignments, choice.main_scheme, serving)
    if engine is None:
        serving.warnings.extend(f"{reason} So it does not serve this output." for reason in refusals.values())
    for name in DEFAULT_TARGETS:
        if engine is None and name not in choice.engines:
            serving.warnings.append(_refusal(model, ENGINES[name], choice.main_scheme))
    for name in serving.flags:
        rules = [ENGINES[name].scheme_rule(scheme) for scheme in choice.schemes.values()]
        serving.warnings.extend(f"{ENGINES[name].title} {rule.caveat}." for rule in rules if rule.caveat)
    if unknown:
        titles = " or ".join(ENGINES[name].title for name in unknown)
        serving.warnings.append(
            f"moeconv does not know whether this output loads in {titles}. Try it before you rely on it."
        )
    return serving


def _planned_uses(model: Model, assignments: list[Assignment], choice: DialectChoice) -> list[Use]:
    schemes = {
        name: choice.schemes.get(item.format) for item in assignments if item.format for name in item.fused.weights
    }
    return uses_in(model, schemes.get)


def _describe(engine: Engine, obstacle: Obstacle) -> str:
    use = obstacle.use
    if obstacle.limit.hidden_multiple == obstacle.limit.share_multiple == 1:
        return f"{engine.title} {obstacle.limit.reason}."
    return f"{engine.title} {obstacle.limit.reason}; those of {use.module} are {use.hidden} and {use.width}."


def _warnings(engine: Engine, obstacles: list[Obstacle]) -> Iterator[str]:
    """For wrong answers, and for flags that only some GPUs need, which the printed command therefore lacks."""
    for obstacle in obstacles:
        flags = " ".join(obstacle.limit.flags)
        if obstacle.limit.outcome == "wrong":
            remedy = f"Serve it there with {flags}, or its answers will be wrong" if flags else "Do not serve it there"
            yield f"{_describe(engine, obstacle)} {remedy}."
        elif flags and not obstacle.holds_on(None):
            yield f"{_describe(engine, obstacle)} Serve it there with {flags}."


def _keep_shared_experts_apart(
    model: Model, assignments: list[Assignment], routed_scheme: StorageScheme, serving: Serving
) -> None:
    routed = routed_formats(assignments)
    shared_experts = [assignment for assignment in assignments if assignment.fused.group == "shared_experts"]
    formats_differ = any(shared.format != routed.get(shared.fused.layer.name) for shared in shared_experts)
    any_is_quantized = any(shared.format for shared in shared_experts)
    for name, flags in serving.flags.items():
        engine = ENGINES[name]
        rule = engine.family_rule(model.family)
        if engine.no_fusion_flag is None:
            continue
        if spares_shared_expert(engine, model, routed_scheme) and rule.loads and not any_is_quantized:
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
    reason = why_experts_are_refused(engine, model.family, scheme)
    cause = f": it {reason}" if reason else ""
    remedy = f"convert with --engine {engine.name}"
    if scheme.format_name in target_formats() and scheme.format_name not in usable:
        remedy += f" and one of these formats: {', '.join(usable)}"
    return f"{engine.title} does not load this output{cause}. To serve it there, {remedy}."


def engines_that_fuse_shared_experts(model: Model, names: list[str], routed_scheme: StorageScheme) -> list[Engine]:
    """Those of these engines that load this model's shared expert into the slot of a routed expert of this scheme."""
    engines = [ENGINES[name] for name in names if not spares_shared_expert(ENGINES[name], model, routed_scheme)]
    return [engine for engine in engines if engine.family_rule(model.family).fuses_shared_expert(model.config)]


def engines_that_build_mtp_unquantized(schemes: list[StorageScheme]) -> str:
    """Their titles, for a message. The text is empty if there are none."""
    titles = [
        engine.title
        for engine in ENGINES.values()
        if any(engine.scheme_rule(scheme).builds_mtp_unquantized for scheme in schemes)
    ]
    return " and ".join(titles)

"""What the user has to know to serve a planned output."""

from dataclasses import dataclass

from moeconv.conversion.planning.dialect_choice import DialectChoice
from moeconv.conversion.planning.selection import Assignment, routed_formats
from moeconv.engines.engine import Engine
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.model import Model


@dataclass(frozen=True)
class Serving:
    flags: dict[str, list[str]]  # by engine that may load the output
    warnings: list[str]


def plan_serving(model: Model, assignments: list[Assignment], choice: DialectChoice, engine: str | None) -> Serving:
    """`engine` is the one that the user named, if any."""
    serving = Serving({name: [] for name in choice.engines}, [])
    routed = routed_formats(assignments)
    shared_experts = [assignment for assignment in assignments if assignment.fused.group == "shared_experts"]
    if any(shared.format != routed.get(shared.fused.layer.name) for shared in shared_experts):
        for fusing in engines_that_fuse_shared_experts(model, choice.engines):
            if fusing.no_fusion_flag:
                serving.flags[fusing.name].append(fusing.no_fusion_flag)
                serving.warnings.append(
                    f"{fusing.title} fuses this model's shared expert with the routed ones, and their formats differ. "
                    f"Serve it there with {fusing.no_fusion_flag}, or its answers will be wrong."
                )
    for name in DEFAULT_TARGETS:
        if engine is None and name not in choice.engines:
            serving.warnings.append(
                f"{ENGINES[name].title} does not load this output. To serve it there, convert with --engine {name}."
            )
    if choice.unknown_engines:
        titles = " or ".join(ENGINES[name].title for name in choice.unknown_engines)
        serving.warnings.append(
            f"moeconv does not know whether this output loads in {titles}. Try it before you rely on it."
        )
    return serving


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

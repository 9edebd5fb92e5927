"""What stands between an engine and the weights of one checkpoint: its loader's failures, and its kernels' limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moeconv.engines.engine import Engine
from moeconv.engines.limits import Limit, limits_of
from moeconv.engines.rules import Verdict
from moeconv.engines.trials import trial_of
from moeconv.engines.uses import PART_TITLES, Use, routed_use
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.family import Family


@dataclass(frozen=True)
class Obstacle:
    limit: Limit
    use: Use  # the first that meets it

    @property
    def verdict(self) -> Verdict:
        """On the engine with the limit's flags."""
        if self.limit.flags:
            return Verdict.LOADS
        return Verdict.UNKNOWN if self.limit.outcome == "unknown" else Verdict.REFUSES

    def holds_on(self, arch: int | None) -> bool:
        """No `arch` means any GPU. Flags that prevent wrong answers on some GPUs are then needed."""
        if arch is not None:
            return self.limit.holds_on(arch)
        return self.limit.holds_on_every_gpu or (self.limit.outcome == "wrong" and bool(self.limit.flags))


def find_obstacles(engine: Engine, family: Family, uses: Sequence[Use], ranks: int = 1) -> list[Obstacle]:
    """Those of every GPU."""
    found: dict[Limit, Use] = {}
    for use in uses:
        for limit in limits_of(engine.name):
            if limit.is_met_by(use, family, uses, ranks):
                found.setdefault(limit, use)
        for limit in _from_trials(engine, family, use, uses):
            found.setdefault(limit, use)
    return [Obstacle(limit, use) for limit, use in found.items()]


def verdict_on_experts(engine: Engine, family: Family, scheme: StorageScheme) -> Verdict:
    """As far as the obstacles to a family's routed experts can be told without a checkpoint."""
    obstacles = find_obstacles(engine, family, [routed_use(family, scheme)])
    return Verdict.worst(obstacle.verdict for obstacle in obstacles if obstacle.holds_on(None))


def why_experts_are_refused(engine: Engine, family: Family, scheme: StorageScheme) -> str | None:
    """The rest of a sentence that begins with the engine's title, if such an obstacle rules them out."""
    obstacles = find_obstacles(engine, family, [routed_use(family, scheme)])
    refusals = [item for item in obstacles if item.holds_on(None) and item.verdict is Verdict.REFUSES]
    return refusals[0].limit.reason if refusals else None


def needed_flags(obstacles: Sequence[Obstacle]) -> list[str]:
    return [word for flags in dict.fromkeys(obstacle.limit.flags for obstacle in obstacles) for word in flags]


def _from_trials(engine: Engine, family: Family, use: Use, all_uses: Sequence[Use]) -> Iterator[Limit]:
    rule = engine.family_rule(family)
    # The user's own file speaks for every format, and without a rule nothing is known anyway.
    if use.scheme is None or family.is_from_user or not rule.loads:
        return
    name = engine.scheme_rule(use.scheme).trial
    if name is None:
        return
    verdict = trial_of(engine.name, family.name, name).verdict(use.part)
    # Where the engine always fuses, the trial's shared expert went into a routed slot. Another format cannot.
    routed_schemes = [other.scheme for other in all_uses if other.part == "experts"]
    if use.part == "shared_experts" and rule.fuses_shared_expert_if == {} and use.scheme not in routed_schemes:
        verdict = Verdict.UNKNOWN
    what = f"this family's {PART_TITLES[use.part]} in {use.scheme.format_name}"
    if verdict is Verdict.REFUSES:
        yield Limit((use.label,), f"does not load {what}", parts=(use.part,))
    elif verdict is Verdict.UNKNOWN:
        yield Limit((use.label,), f"is not known to load {what}", "unknown", parts=(use.part,))

"""Whether an engine serves a checkpoint on a generation of GPU, and at a tensor-parallel size."""

import math
from dataclasses import dataclass, replace

from moeconv.engines.engine import Engine
from moeconv.engines.obstacles import Obstacle, find_obstacles, needed_flags
from moeconv.engines.rules import Verdict
from moeconv.engines.uses import Use, uses_in
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.globs import matches
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG

_BLACKWELL = 100


@dataclass(frozen=True)
class Answer:
    verdict: Verdict  # under the default flags, except that a load which merely fails without `flags` counts
    reason: str = ""  # unless it loads under the default flags
    subject: str = CONFIG  # the module or file that the reason is about
    flags: tuple[str, ...] = ()  # if the verdict is a refusal, the answers are wrong without them


_LOADS = Answer(Verdict.LOADS)


class Compatibility:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.schemes = list(dict.fromkeys(weight.scheme for weight in model.weights.values() if weight.scheme))
        self._uses = uses_in(model, lambda name: model.weights[name].scheme if name in model.weights else None)

    def verdict(self, engine: Engine) -> Verdict:
        """Whether the engine takes this family in these formats and this dialect, on any GPU and with any flags."""
        obstacles = self._obstacles(engine, None, 1)
        return Verdict.worst([self._by_rules(engine), *(obstacle.verdict for obstacle in obstacles)])

    def _by_rules(self, engine: Engine) -> Verdict:
        schemes, quantization = self.schemes, self._model.quantization
        if not schemes and quantization and engine.serves:  # the engine still has to accept the config
            schemes = quantization.schemes[:1]
        has_several_formats = len({scheme.format_name for scheme in schemes}) > 1
        # A read-only scheme is some engine's own way to mix formats.
        mixed = has_several_formats and not any(scheme.read_only for scheme in schemes)
        if engine.serves and engine.family_rule(self._model.family).only_stacked and self._has_unknown_stacks():
            return Verdict.UNKNOWN  # this may be the maker's own form, for which there is no rule
        return engine.judge(self._model.family, schemes, mixed)

    def _has_unknown_stacks(self) -> bool:
        """Whether experts are quantized in stacks, in another scheme than the family's own."""
        schemes = [self._model.stored(mlp).scheme for _, mlp in self._model.routed if mlp.stacked]
        return any(scheme and not scheme.own_stack for scheme in schemes)

    def on_gpu(self, engine: Engine, arch: int | None = None) -> Answer:
        """The reason is the rest of a sentence that begins with the engine's title. No `arch` means any GPU."""
        by_rules = self._by_rules_on(engine, arch)
        if by_rules.verdict is Verdict.REFUSES:
            return by_rules
        answer = _answer_to(self._obstacles(engine, arch, 1))
        if by_rules.verdict is Verdict.UNKNOWN and answer.verdict is not Verdict.REFUSES:
            return replace(by_rules, flags=answer.flags)
        return answer

    def _by_rules_on(self, engine: Engine, arch: int | None) -> Answer:
        verdict = self._by_rules(engine)
        if verdict is Verdict.REFUSES:
            return Answer(verdict, engine.refusal(self._model.family, self.schemes))
        answer = _LOADS
        if verdict is Verdict.UNKNOWN:
            answer = Answer(verdict, "is not known to load this family in this format and dialect")
        if arch is None:
            return answer
        family_rule = engine.family_rule(self._model.family)
        for scheme in self.schemes:
            rule = engine.scheme_rule(scheme)
            for_family = [least for glob, least in family_rule.least_arch.items() if matches(scheme.label, [glob])]
            least_arch = max([rule.least_arch or 0, *for_family])
            if rule.only_amd:
                return Answer(Verdict.REFUSES, f"serves {scheme.format_name} in this dialect only on AMD GPUs")
            if arch < least_arch:
                return Answer(Verdict.REFUSES, f"needs sm{least_arch} or later for {scheme.format_name}")
            if rule.most_arch is not None and arch > rule.most_arch:
                return Answer(Verdict.REFUSES, f"has no {scheme.format_name} kernel for it")
            if rule.least_arch is None and answer is _LOADS:
                answer = Answer(Verdict.UNKNOWN, f"is not known to serve {scheme.format_name} on any given GPU")
        return answer

    def on_ranks(self, engine: Engine, arch: int | None, ranks: int) -> Answer:
        """Whether every width splits over this many ranks. The reason is a whole sentence."""
        config = self._model.config
        heads = config.count("num_attention_heads") or ranks
        key_heads = config.count("num_key_value_heads") or ranks
        # With fewer key heads than ranks, the engines give several ranks a copy of each.
        if heads % ranks or (key_heads % ranks and ranks % key_heads):
            reason = f"{heads} attention heads and {key_heads} key heads do not divide over {ranks} ranks."
            return Answer(Verdict.REFUSES, reason)

        answer = _LOADS
        for use in self._uses:
            if not use.is_split:
                continue
            multiple = self._share_multiple(engine, arch, use)
            if multiple is None and ranks > 1:
                reason = f"It is not known how {engine.title} splits it over ranks."
                answer = Answer(Verdict.UNKNOWN, reason, use.module)
            elif multiple is not None and use.width % (ranks * multiple):
                return Answer(Verdict.REFUSES, _misfit(use, ranks, multiple), use.module)

        on_one_rank = {obstacle.limit for obstacle in self._obstacles(engine, arch, 1)}
        further = [obstacle for obstacle in self._obstacles(engine, arch, ranks) if obstacle.limit not in on_one_rank]
        by_limits = _answer_to(further)
        if not further or (answer is not _LOADS and by_limits.verdict is not Verdict.REFUSES):
            return answer
        return replace(by_limits, reason=f"Over {ranks} ranks, {engine.title} {by_limits.reason}.")

    def _obstacles(self, engine: Engine, arch: int | None, ranks: int) -> list[Obstacle]:
        obstacles = find_obstacles(engine, self._model.family, self._uses, ranks)
        return [obstacle for obstacle in obstacles if obstacle.holds_on(arch)]

    def _share_multiple(self, engine: Engine, arch: int | None, use: Use) -> int | None:
        # The engines pad GPT-OSS's stacked experts before they split them.
        if use.scheme is None or (use.scheme.stacked and not use.scheme.own_stack):
            return 1
        rule = engine.scheme_rule(use.scheme)
        multiple = rule.share_multiple
        is_routed = use.part == "experts"
        if is_routed and self._model.family.activation.gated and arch is not None and arch >= _BLACKWELL:
            multiple = rule.blackwell_share_multiple or multiple
        if multiple is None:
            return None
        group = _group(use.scheme) if engine.serves else 1
        if use.part == "attention":
            return group
        if not (is_routed and rule.splits_groups):
            multiple = math.lcm(multiple, group)
        # An engine can split a block of scales only in routed experts whose width is a whole number of blocks.
        block = use.scheme.format.intermediate_multiple
        if use.width % block or not is_routed:
            return max(multiple, block)
        return multiple


def _group(scheme: StorageScheme) -> int:
    """The number of neighbours in one row that share a scale of their own. It is 1 for any other kind of block."""
    block = scheme.format.coding.block
    if not block or block[0] != 1:
        return 1
    return block[1] or 1


def _misfit(use: Use, ranks: int, multiple: int) -> str:
    share = use.width / ranks
    reason = f"Its width of {use.width} over {ranks} ranks is {share:g}, not a multiple of {multiple}."
    group = _group(use.scheme) if use.scheme else 1
    if group > 1 and share % group:
        return f"{reason} Its groups of {group} would straddle ranks."
    return reason


def _answer_to(obstacles: list[Obstacle]) -> Answer:
    """The worst of them decides."""
    if not obstacles:
        return _LOADS
    for obstacle in obstacles:
        if obstacle.verdict is Verdict.REFUSES:
            return Answer(Verdict.REFUSES, obstacle.limit.reason, obstacle.use.module)
    flags = tuple(needed_flags(obstacles))
    wrong = [obstacle for obstacle in obstacles if obstacle.limit.outcome == "wrong"]
    unknown = [obstacle for obstacle in obstacles if obstacle.verdict is Verdict.UNKNOWN]
    worst = (wrong or unknown or obstacles)[0]
    return Answer(Verdict.REFUSES if wrong else worst.verdict, worst.limit.reason, worst.use.module, flags)

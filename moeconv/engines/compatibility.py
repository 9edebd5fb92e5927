"""Whether an engine serves a checkpoint on a generation of GPU, and at a tensor-parallel size."""

from dataclasses import dataclass

from moeconv.engines.engine import Engine
from moeconv.engines.rules import Verdict
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.globs import matches
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG

_BLACKWELL = 100


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    reason: str = ""  # unless it loads
    subject: str = CONFIG  # the module or file that the reason is about


_LOADS = Answer(Verdict.LOADS)


@dataclass(frozen=True)
class _MlpKind:
    scheme: StorageScheme | None
    width: int
    is_routed: bool


class Compatibility:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.schemes = list(dict.fromkeys(weight.scheme for weight in model.weights.values() if weight.scheme))
        self._example_modules: dict[_MlpKind, str] = {}
        for layer in model.layers:
            for mlp in layer.mlps:
                kind = _MlpKind(model.stored(mlp).scheme, mlp.intermediate, mlp.role == "routed")
                self._example_modules.setdefault(kind, mlp.module)

    def verdict(self, engine: Engine) -> Verdict:
        """Whether the engine takes this family in these formats and this dialect, on any GPU."""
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
        verdict = self.verdict(engine)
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
        for kind, module in self._example_modules.items():
            multiple = self._share_multiple(engine, arch, kind)
            if multiple is None and ranks > 1:
                answer = Answer(Verdict.UNKNOWN, f"It is not known how {engine.title} splits it over ranks.", module)
            elif multiple is not None and kind.width % (ranks * multiple):
                share = kind.width / ranks
                reason = f"Its width of {kind.width} over {ranks} ranks is {share:g}, not a multiple of {multiple}."
                return Answer(Verdict.REFUSES, reason, module)
        return answer

    def _share_multiple(self, engine: Engine, arch: int | None, kind: _MlpKind) -> int | None:
        # The engines pad GPT-OSS's stacked experts before they split them.
        if kind.scheme is None or (kind.scheme.stacked and not kind.scheme.own_stack):
            return 1
        rule = engine.scheme_rule(kind.scheme)
        multiple = rule.share_multiple
        if kind.is_routed and self._model.family.activation.gated and arch is not None and arch >= _BLACKWELL:
            multiple = rule.blackwell_share_multiple or multiple
        if multiple is None:
            return None
        # An engine can split a block of scales only in routed experts whose width is a whole number of blocks.
        block = kind.scheme.format.intermediate_multiple
        if kind.width % block or not kind.is_routed:
            return max(multiple, block)
        return multiple

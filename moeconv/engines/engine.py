"""What every engine provides."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import ClassVar

from moeconv import schema
from moeconv.engines.rules import FamilyRule, SchemeRule, Verdict
from moeconv.engines.skip_lists import SkipListReader, SkipListView
from moeconv.engines.uses import UNQUANTIZED_LABEL
from moeconv.models.dialects.registry import QuantizationConfig
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.family import Family
from moeconv.models.globs import matches


class Engine:
    """The facts that hold for all formats and families. Those that depend on one are in its own file."""

    name: ClassVar[str]
    title: ClassVar[str]  # for messages
    version: ClassVar[str]  # for which the rules hold
    serve_prefix: ClassVar[str | None] = None  # the command that serves a model, up to the model's path
    is_default_target: ClassVar[bool] = False
    # By `Dialect.method`, or by that and a format's name. A method without a reader takes no skip list.
    skip_list_readers: ClassVar[Mapping[str, SkipListReader]] = {}
    # The flag that keeps a shared expert out of the routed experts' slots.
    no_fusion_flag: ClassVar[str | None] = None
    zeroes_subnormal_block_scales: ClassVar[bool] = False
    prefers_modelopt_file: ClassVar[bool] = False  # it reads hf_quant_config.json where config.json differs
    # It needs no input scales if none of the config's groups quantizes activations, whatever the format.
    infers_weight_only: ClassVar[bool] = False

    @property
    def serves(self) -> bool:
        return self.serve_prefix is not None

    def scheme_rule(self, scheme: StorageScheme) -> SchemeRule:
        return _scheme_rule(self.name, scheme)

    def family_rule(self, family: Family) -> FamilyRule:
        where = f"The family {family.name}: engines.{self.name}."
        return schema.build(FamilyRule, family.engines.get(self.name, {}), where)

    def judge(self, family: Family, schemes: Collection[StorageScheme], mixed: bool = False) -> Verdict:
        """Whether the engine loads this family with weights in all of these schemes. With none, it is unquantized.

        `obstacles.py` has what depends on which weights those are.
        """
        family_rule = self.family_rule(family)
        if family_rule.refuses_scheme(UNQUANTIZED_LABEL):
            return Verdict.REFUSES
        verdicts = [Verdict.of(family_rule.loads)]
        if mixed and family_rule.renames:  # a mixed config names its modules as the checkpoint does
            verdicts.append(Verdict.UNKNOWN)
        # A form that is published for this family has rules of its own, and they hold for the whole checkpoint.
        if not any(scheme.families or scheme.tables for scheme in schemes):
            verdicts += [family_rule.verdict(scheme) for scheme in schemes]
        for scheme in schemes:
            rule = self.scheme_rule(scheme)
            wrong_form = scheme.stacked != family.stays_stacked or (family_rule.only_stacked and not scheme.stacked)
            if scheme.own_stack:
                wrong_form = not scheme.suits(family.name)
            if not rule.suits(family.name) or wrong_form or (mixed and not rule.mixes):
                return Verdict.REFUSES
            verdicts.append(rule.verdict(family.name))
        return Verdict.worst(verdicts)

    def refusal(self, family: Family, schemes: Collection[StorageScheme]) -> str:
        """Why `judge` refuses, as the rest of a sentence that begins with the engine's title."""
        return f"does not load this format and dialect for this model{self.family_rule(family).why_refused}"

    def skip_list_view(self, quantization: QuantizationConfig) -> SkipListView:
        """How this engine reads the config."""
        main = quantization.schemes[0]
        method = quantization.dialect.method(quantization.config, main)
        reader = self.skip_list_readers.get(f"{method} {main.format_name}") or self.skip_list_readers.get(method)
        return SkipListView(reader, quantization)

    def own_module_name(self, module: str, rule: FamilyRule, scheme: StorageScheme) -> str:
        """The name that the skip list must match, for the engine to leave this module unquantized."""
        return module if matches(scheme.label, rule.translates_skip_list) else rule.own_name(module)

    def compares_input_scales(self, scheme: StorageScheme) -> bool:
        """Whether the load fails when gate's and up's input scales differ."""
        return False


@cache
def _scheme_rule(engine: str, scheme: StorageScheme) -> SchemeRule:
    where = f"formats/{scheme.format_name}.toml: schemes.engines.{engine}."
    return schema.build(SchemeRule, scheme.engines.get(engine, {}), where)

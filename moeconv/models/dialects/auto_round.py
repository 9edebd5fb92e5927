"""AutoRound's own config, over the tensors of GPTQ, AWQ or compressed-tensors."""

from moeconv.models.dialects.dialect import Config, tables
from moeconv.models.dialects.patterns import matches_pattern
from moeconv.models.dialects.qweight import AWQ, GPTQ, GPTQ_V2, NOTES, Kind, QweightDialect, is_head

_MX = "mx_fp"
_PACKINGS = {
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_gptq": GPTQ,
    "auto_round:auto_awq": AWQ,
    "auto_round:llm_compressor": "llm_compressor",
}
_UNQUANTIZED_BITS = (16, 32)
_PATTERN_CHARACTERS = frozenset(r"*+?^$()[]{}|\\")


class AutoRound(QweightDialect):
    name = "auto-round"
    methods = ("auto-round", "auto_round", "intel/auto-round")
    keys = (
        *NOTES,
        *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"),
        *("bits", "data_type", "extra_config", "group_size", "packing_format", "sym"),
    )

    def kind(self, settings: Config) -> Kind:
        numbers = str(settings.get("data_type") or "int")
        if numbers.startswith(_MX) and "e5m2" not in numbers:  # as in mx_fp4e2m1 and mx_fp_rceil
            numbers = _MX
        elif settings.get("act_bits") not in (None, *_UNQUANTIZED_BITS):
            numbers += f" with {settings['act_bits']}-bit activations"
        # Its first releases gave the packing as `backend`.
        packing = settings.get("packing_format") or settings.get("backend")
        if packing in (None, "auto"):
            packing = "auto_round:llm_compressor" if numbers == _MX else "auto_round:auto_gptq"
        packing = _PACKINGS.get(str(packing), f"packing_format {packing}")
        return Kind(numbers, settings.get("bits"), settings.get("group_size"), settings.get("sym", True), packing)

    def overrides(self, config: Config) -> list[Config]:
        return [rule for rule in tables(config.get("extra_config")) if rule.get("bits") not in _UNQUANTIZED_BITS]

    def settings_of(self, config: Config, module: str) -> Config | None:
        rule = _rule_of(config, module)
        if rule is None and (is_head(module) or not _is_in_blocks(config, module)):
            return None
        settings = config | {"extra_config": None} | (rule or {})
        return None if settings.get("bits") in _UNQUANTIZED_BITS else settings


def _rule_of(config: Config, module: str) -> Config | None:
    """An entry of `extra_config` is a module's name, the end of that, or a pattern."""
    rules = config.get("extra_config")
    if not isinstance(rules, dict):
        return None
    parts = module.split(".")
    for start in range(len(parts)):
        if isinstance(rule := rules.get(".".join(parts[start:])), dict):
            return rule
    for pattern, rule in rules.items():
        is_pattern = isinstance(rule, dict) and not _PATTERN_CHARACTERS.isdisjoint(pattern)
        if is_pattern and matches_pattern(pattern, module, anywhere=True):
            return dict(rule)
    return None


def _is_in_blocks(config: Config, module: str) -> bool:
    """Tools order `model` and `language_model` either way, so only the rest of a block's name is compared."""
    blocks = config.get("block_name_to_quantize") or config.get("to_quant_block_names")
    if isinstance(blocks, str):
        blocks = blocks.split(",")
    if not isinstance(blocks, list) or not all(isinstance(block, str) for block in blocks):
        return True
    return any(_without_prefix(module).startswith(_without_prefix(block.strip())) for block in blocks)


def _without_prefix(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))

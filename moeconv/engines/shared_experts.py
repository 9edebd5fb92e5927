"""Whether an engine loads a checkpoint's shared expert into a routed expert's slot, which takes only their format."""

from moeconv.engines.engine import Engine
from moeconv.models.dialects.scheme import StorageScheme
from moeconv.models.families.structure import MlpSpec
from moeconv.models.globs import matches
from moeconv.models.model import Model


def fuses_shared_expert(engine: Engine, model: Model, shared: MlpSpec, routed_scheme: StorageScheme) -> bool:
    """Under the engine's default flags, for a shared expert whose format is not the routed experts'."""
    rule = engine.family_rule(model.family)
    quantization = model.quantization
    if quantization is None or not rule.fuses_shared_expert(model.config):
        return False
    if engine.scheme_rule(routed_scheme).stops_fusion:
        return False
    for glob, name in rule.fuses_unless_skipped.items():
        if matches(routed_scheme.label, [glob]):
            return not engine.skip_list_view(quantization).skips(name.replace("{shared}", shared.module))
    # Where a config lists each module's format, the engines compare the shared expert's with the routed ones'.
    is_listed = quantization.dialect.listed_modules(quantization.config) is not None
    if is_listed or engine.scheme_rule(routed_scheme).compares_shared_expert or model.stored(shared).format is None:
        return not (rule.heeds_skipped_shared_expert and engine.scheme_rule(routed_scheme).skip_stops_fusion)
    return True


def spares_shared_expert(engine: Engine, model: Model, routed_scheme: StorageScheme) -> bool:
    """Whether the engine is relied on to leave an unquantized shared expert out of the slots of such routed experts."""
    heeds = engine.family_rule(model.family).heeds_skipped_shared_expert
    return heeds and engine.scheme_rule(routed_scheme).spares_shared_expert

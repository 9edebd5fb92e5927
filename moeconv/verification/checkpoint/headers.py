"""Runs every check that needs only the config and the headers."""

from dataclasses import replace

from moeconv.engines.compatibility import Answer, Compatibility
from moeconv.engines.engine import Engine
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES, SERVING_ENGINES
from moeconv.engines.rules import Verdict
from moeconv.errors import Malformed
from moeconv.models.model import Model
from moeconv.verification.checkpoint.compatibility import CompatibilityTable
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.joined import check_joined_formats
from moeconv.verification.checkpoint.kv_cache import check_kv_cache
from moeconv.verification.checkpoint.mixed_configs import check_mixed_config
from moeconv.verification.checkpoint.module_rules import check_module_rules
from moeconv.verification.checkpoint.never_quantized import check_never_quantized
from moeconv.verification.checkpoint.schemes import check_schemes
from moeconv.verification.checkpoint.side_files import check_side_files
from moeconv.verification.checkpoint.skip_lists import check_skip_lists
from moeconv.verification.checkpoint.structure import check_structure


def check_headers(
    model: Model, findings: Findings, engine: str | None = None, arch: int | None = None, ranks: int = 1
) -> tuple[list[str], CompatibilityTable]:
    """Add what the headers show to `findings`. Returns the target engines, and the compatibility table.

    A finding is a fault if it affects a target. That is `engine`, or else each default target that takes the format.
    """
    compatibility = Compatibility(model)
    accepting = [name for name in SERVING_ENGINES if compatibility.verdict(ENGINES[name]) is not Verdict.REFUSES]
    targets = [engine] if engine else _default_targets(compatibility, accepting, arch)
    try:
        check_structure(model, findings)
        check_side_files(model, findings)
        check_schemes(model, findings)
        check_joined_formats(model, findings)
        check_mixed_config(model, findings)
        check_never_quantized(model, [ENGINES[name] for name in accepting], findings)
        check_skip_lists(model, [ENGINES[name] for name in accepting], findings)
        check_module_rules(model, [ENGINES[name] for name in accepting], findings)
        judged = list(dict.fromkeys([*targets, *DEFAULT_TARGETS]))
        check_kv_cache(model, [name for name in judged if name in accepting], findings)
        for name in judged:
            _check_engine(ENGINES[name], compatibility, arch, ranks, findings)
    except Malformed as error:
        findings.add_error(error)
    return targets, CompatibilityTable(model, compatibility)


def _default_targets(compatibility: Compatibility, accepting: list[str], arch: int | None) -> list[str]:
    """If no default target can serve the checkpoint, their reasons become the faults."""
    candidates = [name for name in DEFAULT_TARGETS if name in accepting]
    on_this_gpu = [
        name for name in candidates if compatibility.on_gpu(ENGINES[name], arch).verdict is not Verdict.REFUSES
    ]
    return on_this_gpu or candidates or list(DEFAULT_TARGETS)


def _check_engine(
    engine: Engine, compatibility: Compatibility, arch: int | None, ranks: int, findings: Findings
) -> None:
    on_gpu = compatibility.on_gpu(engine, arch)
    _add_answer(engine, replace(on_gpu, reason=f"{engine.title} {on_gpu.reason}."), "unsupported", findings)
    if on_gpu.verdict is not Verdict.REFUSES or on_gpu.flags:
        _add_answer(engine, compatibility.on_ranks(engine, arch, ranks), "does-not-split", findings)


def _add_answer(engine: Engine, answer: Answer, refusal_code: str, findings: Findings) -> None:
    detail = answer.reason
    if answer.flags:
        detail += f" Serve it there with {' '.join(answer.flags)}."
    if answer.verdict is Verdict.UNKNOWN:
        findings.add("engine-unknown", answer.subject, detail, [engine.name])
    elif answer.verdict is Verdict.REFUSES:
        findings.add("wrong-without-flags" if answer.flags else refusal_code, answer.subject, detail, [engine.name])
    elif answer.flags:
        findings.add("needs-flags", answer.subject, detail, [engine.name])

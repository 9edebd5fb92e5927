"""Everything that the config and the headers show."""

from moeconv.engines.registry import ENGINE_NAMES
from moeconv.errors import Malformed
from moeconv.models.model import Model
from moeconv.storage.checkpoint import CONFIG
from moeconv.verification.checkpoint.compatibility import Compatibility
from moeconv.verification.checkpoint.findings import Findings
from moeconv.verification.checkpoint.schemes import DEFAULT_JUDGES, check_schemes, supporting_engines
from moeconv.verification.checkpoint.skip_lists import check_skip_lists
from moeconv.verification.checkpoint.structure import check_structure


def check_headers(
    model: Model, findings: Findings, engine: str | None = None, arch: int | None = None, ranks: int = 1
) -> tuple[list[str], Compatibility]:
    """Returns the engines to judge by: the one given, or those of vLLM and SGLang that take this format."""
    supporting = supporting_engines(model)
    compatibility = Compatibility(model, supporting)
    able = [name for name in DEFAULT_JUDGES if name in supporting]
    judges = (
        [engine]
        if engine
        else [name for name in able if not compatibility.limit(name, arch)] or able or [*DEFAULT_JUDGES]
    )
    try:
        check_structure(model, findings)
        check_schemes(model, findings)
        check_skip_lists(model, supporting, findings)
        for name in dict.fromkeys([*judges, *DEFAULT_JUDGES]):
            if limit := compatibility.limit(name, arch):
                findings.add("unsupported", CONFIG, f"{ENGINE_NAMES[name]} {limit}.", [name])
            elif split := compatibility.split_limit(name, arch, ranks):
                findings.add("does-not-split", *split, [name])
    except Malformed as error:
        findings.add_error(error)
    return judges, compatibility

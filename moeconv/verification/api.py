"""Verifies a checkpoint from any tool.

Checking the headers must not import torch, so the checks of values are imported only when they run.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from moeconv import schema
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES, EngineName
from moeconv.errors import MoeconvError
from moeconv.kernels.archs import parse_arch
from moeconv.models.model import open_model
from moeconv.numerics.devices import choose_device, explained
from moeconv.progress import Progress
from moeconv.report import Check, Support
from moeconv.storage.hub import locate
from moeconv.verification.checkpoint.completeness import coverage
from moeconv.verification.checkpoint.findings import Finding, Findings
from moeconv.verification.checkpoint.headers import check_headers
from moeconv.verification.checkpoint.opening import open_or_report

VERIFICATION_VERSION = 1
GpuGeneration = Literal["sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm107", "sm110", "sm120", "sm121"]

# The engines run on these GPUs, though no fused kernel does.
_ARCHS_WITHOUT_KERNELS = (75, 80, 86)
_STRUCTURE_CHECK_CUT_SHORT = Check("structure", True, "only up to the first fault, which keeps the model from opening")


@dataclass(frozen=True)
class Verification:
    """What `verify` found.

    Attributes:
        model: The folder or Hub id, as the caller gave it.
        engines: The target engines. A finding is a fault only if it affects one of them.
        findings: Everything that was found, with the faults before the warnings.
        checks: The structure, values, source and kernel checks, and whether each one ran.
        compatibility: For each engine and GPU generation, whether the checkpoint loads. It is empty if the checkpoint
            is too broken to open.
    """

    model: str
    engines: list[str]
    findings: list[Finding]
    checks: list[Check]
    compatibility: list[Support]

    @property
    def sound(self) -> bool:
        """Whether the checks that ran found no fault. Warnings do not count."""
        return not any(finding.severity == "fault" for finding in self.findings)

    @property
    def unknown(self) -> list[str]:
        """The target engines for which moeconv has no rule, so that it cannot say whether they load the checkpoint."""
        without_rule: set[str] = set()
        for finding in self.findings:
            if finding.code == "engine-unknown":
                without_rule.update(finding.engines)
        return [engine for engine in self.engines if engine in without_rule]

    def to_dict(self) -> dict[str, Any]:
        """Converts the result to plain data.

        Returns:
            What `moeconv verify --json` prints: the fields, with `sound`, `unknown` and `verification_version`.
        """
        verdict = {"verification_version": VERIFICATION_VERSION, "sound": self.sound, "unknown": self.unknown}
        return verdict | asdict(self)


@explained()
def verify(
    model: str | Path,
    *,
    source: str | Path | None = None,
    engine: EngineName | None = None,
    arch: GpuGeneration | None = None,
    tp: int = 1,
    headers_only: bool = False,
    revision: str | None = None,
    source_revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Checks that a checkpoint, written by any tool, will load in the engines and compute the right answers.

    Faults in the checkpoint are returned as findings, not raised.

    Args:
        model: The checkpoint's folder or Hub id.
        source: The folder or Hub id of the model that it was made from, to compare every weight with.
        engine: The one target engine. By default the targets are whichever of vLLM and SGLang take the format.
        arch: The GPU generation on which the checkpoint must load. By default any one will do.
        tp: The tensor-parallel size at which the checkpoint must load.
        headers_only: Check the structure alone, and neither read nor download any weights.
        revision: The branch, tag or commit of `model`, if it is a Hub id.
        source_revision: The branch, tag or commit of `source`, if it is a Hub id.
        family: A TOML file that describes a model family which moeconv does not know.
        device: Where to compute: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        progress: Is told how many bytes have been checked.

    Returns:
        The findings, and which checks ran. Its `sound` property is the verdict.

    Raises:
        MoeconvError: If the checkpoint could not be judged: an argument is wrong, a model is not found, its kind of
            quantization is one that moeconv cannot read, or a kernel fails for no known reason.
    """
    engine_name = schema.choose(engine, ENGINES, "The engine") if engine else None
    generation = parse_arch(arch, also=_ARCHS_WITHOUT_KERNELS) if arch else None
    if tp < 1:
        raise MoeconvError(f"--tp {tp} is not a number of ranks. Pass 1 or more.")
    if source and headers_only:
        raise MoeconvError("--source compares values, which --headers-only does not read. Leave out one of them.")
    if device:
        choose_device(device)  # A wrong name is refused at once, even if no values will be read.

    findings = Findings()
    opened_model = open_or_report(locate(model, revision), Path(family) if family else None, findings)
    opened_source = open_model(source, source_revision, family) if source else None
    if opened_model is None:
        targets = [engine_name] if engine_name else list(DEFAULT_TARGETS)
        return Verification(
            model=str(model),
            engines=targets,
            findings=findings.judged_by(targets),
            checks=[_STRUCTURE_CHECK_CUT_SHORT, *_checks_not_run("the structure is too broken")],
            compatibility=[],
        )

    targets, compatibility = check_headers(opened_model, findings, engine_name, generation, tp)
    if headers_only:
        later_checks = _checks_not_run("--headers-only was given")
    else:
        from moeconv.verification.checkpoint.value_checks import run_value_checks

        later_checks = run_value_checks(
            opened_model, opened_source, findings, device=choose_device(device), progress=progress or Progress()
        )
    return Verification(
        model=str(model),
        engines=targets,
        findings=findings.judged_by(targets),
        checks=[
            Check("structure", True, f"the files, the config and the headers; {coverage(opened_model)}"),
            *later_checks,
        ],
        compatibility=compatibility.table(findings),
    )


def _checks_not_run(reason: str) -> list[Check]:
    return [Check(name, False, reason) for name in ("values", "source", "kernel")]

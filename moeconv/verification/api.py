"""Verifies a checkpoint from any tool."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from moeconv import schema
from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice, parse_arch
from moeconv.models.budget import Budget
from moeconv.models.model import Model, open_model
from moeconv.numerics.devices import choose_device, explained
from moeconv.progress import Progress
from moeconv.report import Check, Support
from moeconv.storage.hub import locate
from moeconv.verification.checkpoint.compatibility import engine_rules
from moeconv.verification.checkpoint.findings import Finding, Findings
from moeconv.verification.checkpoint.headers import check_headers
from moeconv.verification.checkpoint.opening import open_for_audit
from moeconv.verification.checkpoint.schemes import DEFAULT_JUDGES
from moeconv.verification.checkpoint.source import Pairing
from moeconv.verification.checkpoint.sweep import Sweep
from moeconv.verification.checks.kernel_check import KernelCheck

VERIFICATION_VERSION = 1
DEPTHS = ("structure", "values", "source", "kernel")


@dataclass(frozen=True)
class Verification:
    model: str
    engines: list[str]  # those that it is judged by
    findings: list[Finding]
    checks: list[Check]
    compatibility: list[Support]

    @property
    def sound(self) -> bool:
        return not any(finding.severity == "fault" for finding in self.findings)

    @property
    def unknown(self) -> list[str]:
        """The target engines for which moeconv has no rule, so that it cannot say whether they load the checkpoint."""
        without_rule = [finding.engines for finding in self.findings if finding.code == "engine-unknown"]
        return [engine for engine in self.engines if any(engine in engines for engines in without_rule)]

    def to_dict(self) -> dict[str, Any]:
        verdict = {"verification_version": VERIFICATION_VERSION, "sound": self.sound, "unknown": self.unknown}
        return verdict | asdict(self)


@explained()
def verify(
    model: str | Path,
    *,
    source: str | Path | None = None,
    engine: str | None = None,
    arch: str | None = None,
    tp: int = 1,
    headers_only: bool = False,
    revision: str | None = None,
    source_revision: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """A faulty checkpoint is a result. `MoeconvError` means that it could not be judged."""
    engine = engine and schema.choose(engine, engine_rules(), "The engine")
    generation = parse_arch(arch, also=(75, 80, 86)) if arch else None
    if tp < 1:
        raise MoeconvError(f"--tp {tp} is not a number of ranks. Give 1 or more.")
    if source and headers_only:
        raise MoeconvError("--source compares values, which --headers-only does not read. Leave out one of them.")
    findings, where = Findings(), choose_device(device)
    subject = open_for_audit(locate(model, revision), Path(family) if family else None, findings)
    original = open_model(source, source_revision, family) if source else None

    checks = [Check("structure", True, "the files, the config and every tensor's name, dtype and shape")]
    if subject is None:
        judges = [engine] if engine else [*DEFAULT_JUDGES]
        checks += [Check(depth, False, "the structure is too broken") for depth in DEPTHS[1:]]
        return Verification(str(model), judges, findings.judged_by(judges), checks, [])
    judges, compatibility = check_headers(subject, findings, engine, generation, tp)
    if headers_only:
        checks += [Check(depth, False, "--headers-only was given") for depth in DEPTHS[1:]]
    else:
        checks += _check_values(
            subject,
            original,
            findings,
            KernelCheck("auto", where, KernelChoice(), Progress()),
            where,
            progress or Progress(),
        )
    return Verification(str(model), judges, findings.judged_by(judges), checks, compatibility.table(findings))


def _check_values(
    model: Model, source: Model | None, findings: Findings, gate: KernelCheck, device: torch.device, progress: Progress
) -> list[Check]:
    for each in filter(None, (model, source)):
        each.checkpoint.files.fetch(each.checkpoint.shards)
    pairing = Pairing(model, source, findings) if source else None
    if pairing:
        pairing.check_inventory()
    Sweep(model, findings, device, gate, Budget.of(model, device), pairing).run(progress)
    if pairing and not findings.has("weights-differ", "halves-exchanged", "nibbles-exchanged"):
        findings.discard("weights-implausible")  # the source is like that too
    outcomes = gate.outcomes() or [(findings.has("kernel-mismatch"), "it stopped at the first fault in the values")]
    return [
        Check("values", True, f"every value of {len(model.checkpoint.tensors):,} tensors"),
        Check(
            "source",
            bool(source),
            "every tensor against the source's" if source else "no --source was given",
        ),
        *(Check("kernel", ran, detail) for ran, detail in outcomes),
    ]

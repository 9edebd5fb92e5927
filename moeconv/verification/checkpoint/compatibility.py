"""The table of which engine serves a checkpoint on which generation of GPU."""

from moeconv.engines.compatibility import Compatibility
from moeconv.engines.engine import Engine
from moeconv.engines.registry import ENGINES
from moeconv.engines.rules import Verdict
from moeconv.kernels.choice import KernelChoice, KernelLimit
from moeconv.kernels.kernel import Kernel
from moeconv.models.model import Model
from moeconv.report import Support
from moeconv.verification.checkpoint.findings import Findings

GENERATIONS = (80, 89, 90, 100, 120)
TP_SIZES = (1, 2, 4, 8, 16)
# Each cell finds these faults for itself, because they may hold on some generations only.
_BY_GENERATION = ("unsupported", "wrong-without-flags")


class CompatibilityTable:
    def __init__(self, model: Model, compatibility: Compatibility) -> None:
        self._model = model
        self._compatibility = compatibility

    def table(self, findings: Findings) -> list[Support]:
        """One cell for each engine and generation. A fault among the findings stops the engines that it affects."""
        kernels = {arch: self._kernels(arch) for arch in GENERATIONS}
        return [
            self._cell(engine, arch, kernels[arch], findings) for engine in ENGINES.values() for arch in GENERATIONS
        ]

    def _cell(self, engine: Engine, arch: int, kernels: list[Kernel], findings: Findings) -> Support:
        answer = self._compatibility.on_gpu(engine, arch)
        verdict, note = answer.verdict, answer.reason
        if answer.flags:
            note += f"; serve it with {' '.join(answer.flags)}"
        faults = [code for code in findings.stopping(engine.name) if code not in _BY_GENERATION]
        if faults and verdict is not Verdict.REFUSES:
            verdict, note = Verdict.REFUSES, ", ".join(dict.fromkeys(faults))
        if verdict is Verdict.LOADS:
            rules = [engine.scheme_rule(scheme) for scheme in self._compatibility.schemes]
            note = "; ".join(filter(None, [note, *(rule.caveat for rule in rules)]))
        sizes = []
        if verdict is Verdict.LOADS:
            answers = {size: self._compatibility.on_ranks(engine, arch, size) for size in TP_SIZES}
            sizes = [size for size, split in answers.items() if split.verdict is verdict and not split.flags]
        return Support(
            engine=engine.name,
            version=engine.version,
            arch=f"sm{arch}",
            loads=bool(sizes),
            tp=sizes,
            kernels=[kernel.id for kernel in kernels],
            note=note,
            known=verdict is not Verdict.UNKNOWN,
            kernel_names=[kernel.name for kernel in kernels],
            flags=list(answer.flags),
        )

    def _kernels(self, arch: int) -> list[Kernel]:
        """The kernels that can take the routed experts, in any of their formats."""
        layers = [self._model.stored(mlp) for _, mlp in self._model.routed]
        one_per_format = {stored.format: stored for stored in layers}
        kernels = []
        for stored in one_per_format.values():
            try:
                kernels += KernelChoice(None, arch).fitting(stored.format, stored.activation, stored.has_biases)
            except KernelLimit:
                continue
        return kernels

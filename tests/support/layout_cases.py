"""The cases for which `tests/kernels/known_answers.json` holds the digests of FlashInfer's own packed bytes."""

import json
from dataclasses import dataclass
from pathlib import Path

from moeconv.kernels.kernel import Kernel
from moeconv.kernels.packing import Packing
from moeconv.kernels.table import KERNELS
from tests.support.experts import digest, fixed_experts

KNOWN_ANSWERS = Path(__file__).parents[1] / "kernels" / "known_answers.json"
DIGESTED_PARTS = ("fc1_weight", "fc1_scale", "fc2_weight", "fc2_scale")


@dataclass(frozen=True)
class LayoutCase:
    kernel: Kernel
    hidden: int
    intermediate: int
    gated: bool

    @property
    def key(self):
        return f"{self.kernel.id} {self.hidden}x{self.intermediate} {'gated' if self.gated else 'ungated'}"

    def experts(self):
        return fixed_experts(self.kernel.weights, self.hidden, self.intermediate, self.gated)

    def packed_digest(self, device="cpu"):
        experts = self.experts().map_tensors(lambda tensor: tensor.to(device))
        packed = Packing.of(self.kernel.layout, experts).pack(experts)
        return digest(packed[part] for part in DIGESTED_PARTS if part in packed)


def _sizes(kernel):
    """Return aligned sizes, and unaligned ones too where FlashInfer's helpers pad."""
    swizzles_for_cutile = kernel.provider == "cutile" and kernel.layout.scales
    if kernel.id in ("T3", "T5", "T6") or swizzles_for_cutile:
        return [(512, 256), (320, 192)]
    return [(512, 256)]


CASES = [
    LayoutCase(kernel, hidden, intermediate, gated)
    for kernel in KERNELS.values()
    for hidden, intermediate in _sizes(kernel)
    for gated in (True, False)
]


def known_answers():
    return json.loads(KNOWN_ANSWERS.read_text())

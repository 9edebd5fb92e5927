"""The cases whose bytes FlashInfer's helpers gave, in `layouts/known_answers.json`."""

import json
from pathlib import Path

from moeconv.kernels.packing import Packing
from moeconv.kernels.table import KERNELS
from tests.support.experts import digest, fixed_experts

KNOWN_ANSWERS = Path(__file__).parents[1] / "kernels" / "known_answers.json"
PARTS = ("fc1_weight", "fc1_scale", "fc2_weight", "fc2_scale")


def _shapes(kernel):
    """Aligned; and, where FlashInfer's helpers pad, not."""
    pads = kernel.id in ("T3", "T5", "T6") or (kernel.backend == "cutile" and kernel.layout.scales)
    return [(512, 256), *([(320, 192)] if pads else [])]


CASES = {
    f"{kernel.id} {hidden}x{intermediate} {'gated' if gated else 'ungated'}": (kernel, hidden, intermediate, gated)
    for kernel in KERNELS.values()
    for hidden, intermediate in _shapes(kernel)
    for gated in (True, False)
}


def experts_of(case):
    kernel, *shape = CASES[case]
    return fixed_experts(kernel.weights, *shape)


def our_digest(case, device="cpu"):
    experts = experts_of(case).map_tensors(lambda tensor: tensor.to(device))
    packed = Packing.of(CASES[case][0].layout, experts).pack(experts)
    return digest(packed[part] for part in PARTS if part in packed)


def known_answers():
    return json.loads(KNOWN_ANSWERS.read_text())

import json
import subprocess
import sys

import pytest

from moeconv import MoeconvError
from moeconv.kernels.choice import KernelChoice, KernelLimit
from moeconv.kernels.table import DENSE_KERNELS, KERNELS, providers
from tests.support.commands import run
from tests.support.experts import SWIGLU
from tests.support.weights import FORMATS


def test_every_kernel_is_chosen_by_its_name_or_its_id_in_any_case():
    for kernel in KERNELS.values():
        for text in (kernel.id, kernel.id.lower(), kernel.name, kernel.name.upper().replace("-", "_")):
            assert KernelChoice.parse(text, None) == KernelChoice(kernel.id)
    assert KernelChoice.parse("CUTLASS", "SM_90a") == KernelChoice("cutlass", 90)


def test_no_word_has_two_meanings():
    kernels = [*KERNELS.values(), *DENSE_KERNELS.values()]
    words = [*providers(), *(kernel.id.lower() for kernel in kernels), *(kernel.name for kernel in kernels)]
    assert len(words) == len(set(words))


@pytest.mark.parametrize(
    ("fmt", "arch", "ids"),
    [
        ("fp8", 90, ["C2", "U2", "U2-fp8"]),
        ("mxfp4", 90, ["U5", "C4"]),
        ("int4a8", 90, ["C8"]),
        ("int4", 100, ["T7"]),
        ("nvfp4", 100, ["T5", "C5"]),
        ("nvfp4", 120, ["U4-sm120", "U6-nvfp4", "C5"]),
    ],
)
def test_the_order_of_preference(fmt, arch, ids):
    assert [kernel.id for kernel in KernelChoice(arch=arch).fitting(FORMATS[fmt], SWIGLU, biases=False)] == ids


def test_errors_give_names_and_no_ids():
    with pytest.raises(MoeconvError, match=r"Did you mean cutlass-nvfp4\?") as unknown:
        KernelChoice.parse("cutlas-nvfp4", None)
    assert "C5" not in str(unknown.value)
    with pytest.raises(KernelLimit, match="No cutlass-nvfp4 kernel takes these nvfp4 experts on sm90") as limit:
        KernelChoice.parse("C5", "sm90").fitting(FORMATS["nvfp4"], SWIGLU, biases=False)
    assert "C5" not in str(limit.value)
    assert "Use --kernel cutile --arch sm90 or" in str(limit.value)


def test_the_listing_gives_names():
    assert "trtllm-nvfp4" in run("kernels", "--device", "cpu").stdout
    rows = {row["id"]: row for row in json.loads(run("kernels", "--device", "cpu", "--json").stdout)}
    assert (rows["C3"]["name"], rows["C3"]["backend"]) == ("cutlass-fp8-block", "cutlass")
    assert rows["C3"]["tested"] == "ran on an H100"
    assert rows["M2"]["backend"] == "mm_mxfp8 trtllm"


WITHOUT_TORCH = """
import sys
from moeconv import Progress
from moeconv.kernels.choice import packing_choice
from moeconv.kernels.shapes import PackedShapes
from moeconv.models.activation import Activation
from moeconv.numerics.formats import all_formats
from moeconv.verification.checks.kernel_check import KernelCheck, LayerKind

kind = LayerKind(all_formats()["nvfp4"], Activation(), has_biases=False)
choice = packing_choice("trtllm", "sm100", "cpu")
layout = choice.fitting(*kind)[0].layout
assert PackedShapes(layout, kind.format, kind.activation, 320, 192).outline(4, biases=True, input_scales=True)
check = KernelCheck("auto", "cpu", choice, Progress())
check.prepare(kind)
((ran, reason),) = check.outcomes()
assert not ran and "the device is the CPU" in reason
assert "torch" not in sys.modules
"""


def test_choosing_and_planning_import_no_torch():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)

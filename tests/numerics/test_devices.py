"""Choosing a device and a back end, which a dry run does without torch."""

import subprocess
import sys

import pytest
import torch

from moeconv import MoeconvError
from moeconv.numerics.devices import choose_device, device_type_for_planning, explained
from moeconv.numerics.quantizer import choose_quantizer
from tests.support.weights import FORMATS

PLANNING = """
import sys
from moeconv.numerics import devices, formats, quantizer

devices._GPU_DRIVER_FILES = ()
with devices.explained():
    chosen = quantizer.choose_quantizer(devices.device_type_for_planning(None), None, None)
    fmt = formats.all_formats()["nvfp4"]
    print(chosen.backend_name, chosen.rounding(fmt).name, fmt.coding.scale.stored_dtype)
print(sorted({"torch", "numba", "triton"} & set(sys.modules)))
"""


def test_planning_imports_no_torch():
    result = subprocess.run([sys.executable, "-c", PLANNING], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["cpu search F8_E4M3", "[]"]


def result_or_message(function):
    try:
        return function()
    except MoeconvError as error:
        return str(error)


@pytest.mark.parametrize(("has_driver", "gpu_count"), [(False, 0), (True, 0), (True, 2)])
def test_planning_answers_as_a_real_run_does(has_driver, gpu_count, monkeypatch, tmp_path):
    driver_file = tmp_path if has_driver else tmp_path / "absent"
    monkeypatch.setattr("moeconv.numerics.devices._GPU_DRIVER_FILES", (driver_file,))
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu_count > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpu_count)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)

    def check(name, backend):
        planned = result_or_message(lambda: device_type_for_planning(name, backend))
        assert planned == result_or_message(lambda: choose_device(name, backend).type)
        return planned

    for name in (None, "Auto", "CPU", "cuda", "cuda:1", "cuda:2", "cuda:x", "tpu", torch.device("cpu")):
        for backend in (None, "cpu", "Torch", "nonsense"):
            check(name, backend)
    assert check(None, None) == ("cuda" if gpu_count else "cpu")
    assert check(None, "cpu") == "cpu"
    assert f"torch sees {gpu_count} GPUs" in check("cuda:2", None)


def test_choices_that_do_not_go_together_are_refused(monkeypatch):
    with pytest.raises(MoeconvError, match=r"does not run on cuda\. Pass --device cpu"):
        choose_quantizer("cuda", "cpu", None)
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(MoeconvError, match=r"cannot start .*pip install numba"):
        choose_quantizer("cpu", None, None)


def test_the_limits_of_modelopt_are_known_before_it_is_imported(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    assert choose_quantizer("cpu", "modelopt", None).rounding(FORMATS["nvfp4"]).name == "absmax"
    with pytest.raises(MoeconvError, match="absmax only"):
        choose_quantizer("cpu", "modelopt", "search")
    with pytest.raises(MoeconvError, match="no power-of-two"):
        choose_quantizer("cpu", "modelopt", None, power_of_two=True).rounding(FORMATS["fp8-block"])


def test_running_out_of_gpu_memory_is_explained_and_other_errors_keep_their_type():
    with pytest.raises(MoeconvError, match="lower --max-memory"), explained():
        raise torch.OutOfMemoryError
    with pytest.raises(RuntimeError, match="unrelated"), explained():
        raise RuntimeError("unrelated")

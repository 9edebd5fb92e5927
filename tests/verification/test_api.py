"""The verdict of `verify`: which checks run, which engines count, and what the command prints."""

import json
import shutil
from dataclasses import replace
from typing import get_args

import pytest

import moeconv
from moeconv import MoeconvError
from moeconv.kernels.archs import ARCHS
from moeconv.verification.api import GpuGeneration
from moeconv.verification.checkpoint.findings import Findings
from tests.support.checkpoints import make_qwen, read_json
from tests.support.commands import run
from tests.support.corpus import STRUCTURE, Case
from tests.support.edits import configure, declare, drop
from tests.support.families import SETTINGS
from tests.support.faults import plant
from tests.support.findings import fault_codes, warning_codes
from tests.support.weights import FORMATS


@pytest.mark.parametrize("fmt", FORMATS)
def test_our_output_is_valid(qwen, converted, fmt):
    result = moeconv.verify(converted(fmt), source=qwen, device="cpu")
    assert result.sound
    assert warning_codes(result) <= {"tokenizer-missing", "unsupported", "needs-flags"}
    ran = [(check.name, check.ran) for check in result.checks]
    assert ran == [("structure", True), ("values", True), ("source", True), ("kernel", False)]
    assert moeconv.verify(converted(fmt)).sound


@pytest.mark.parametrize("name", SETTINGS)
def test_every_family_is_valid_before_and_after_quantizing(family, converted, name):
    source, _ = family(name)
    quantized = converted("mxfp4" if name == "gpt_oss" else "mxfp8", name)
    expected = {"processor-missing"} if "vision_config" in read_json(source) else set()
    assert fault_codes(moeconv.verify(source)) == expected
    assert fault_codes(moeconv.verify(quantized, source=source)) == expected


def test_a_fault_counts_only_for_the_engines_that_it_affects(converted, tmp_path):
    renamed = STRUCTURE["mxfp8 scales named _inv"].build(converted, tmp_path / "renamed")
    assert not moeconv.verify(renamed).sound
    assert not moeconv.verify(renamed, engine="vllm").sound
    assert moeconv.verify(renamed, engine="sglang").sound

    weight_only = declare(config_groups={"group_0": {"input_activations": None}})
    unlabelled = Case(None, "nvfp4", drop("input_scale"), weight_only).build(converted, tmp_path / "unlabelled")
    assert moeconv.verify(unlabelled, engine="vllm").sound
    assert not moeconv.verify(unlabelled, engine="sglang").sound


def test_a_fault_in_another_engine_is_a_warning(converted, tmp_path):
    folder = shutil.copytree(converted("nvfp4"), tmp_path / "model")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    by_default = moeconv.verify(folder)
    assert by_default.sound
    assert "configs-disagree" in warning_codes(by_default)
    assert fault_codes(moeconv.verify(folder, engine="trtllm")) == {"configs-disagree"}


def test_target_engines_without_a_rule_are_listed_as_unknown(converted):
    result = moeconv.verify(converted("mxfp8"), headers_only=True)
    assert result.unknown == []

    findings = Findings()
    findings.add("engine-unknown", "config.json", "There is no rule.", ["sglang", "trtllm"])
    result = replace(result, engines=["vllm", "sglang"], findings=findings.judged_by(["vllm", "sglang"]))
    assert result.sound
    assert result.unknown == ["sglang"]
    assert result.to_dict()["unknown"] == ["sglang"]


def test_no_engine_is_verified_for_an_unknown_family(converted, tmp_path):
    folder = Case(None, "mxfp8", config=configure(model_type="novel_moe")).build(converted, tmp_path)
    result = moeconv.verify(folder)
    assert result.sound
    assert result.unknown == result.engines
    assert not any(cell.loads for cell in result.compatibility)
    (doubt,) = (finding for finding in result.findings if finding.code == "family-unknown")
    assert "Not checked" in doubt.detail
    assert "is sound" not in run("verify", folder).stdout


def test_a_model_that_does_not_open_is_not_said_to_be_checked_whole(converted, tmp_path):
    structure, *others = moeconv.verify(STRUCTURE["an absent expert"].build(converted, tmp_path)).checks
    assert "only up to the first fault" in structure.detail
    assert not any(check.ran for check in others)


def test_the_kernel_check_runs_where_a_kernel_can(converted, simulated, monkeypatch):
    monkeypatch.setattr("moeconv.verification.checks.kernel_check.arch_of", lambda _: 100)
    assert moeconv.verify(converted("mxfp8"), device="cpu").checks[3].ran
    plant(monkeypatch, "halves")
    assert fault_codes(moeconv.verify(converted("mxfp8"), device="cpu")) == {"kernel-mismatch"}


def test_a_wrong_device_is_refused_even_if_no_values_are_read(qwen):
    with pytest.raises(MoeconvError, match="tpu"):
        moeconv.verify(qwen, headers_only=True, device="tpu")


def test_the_type_of_arch_lists_the_generations_that_are_taken(qwen):
    generations = get_args(GpuGeneration)
    assert {f"sm{arch}" for arch in ARCHS} <= set(generations)
    for generation in generations:
        assert moeconv.verify(qwen, arch=generation, headers_only=True).checks[0].ran


def test_the_table_of_tensor_parallel_sizes(tmp_path):
    source = make_qwen(tmp_path / "in", layers=1, experts=2, hidden=512, intermediate=1536)
    output = tmp_path / "out"
    planned = moeconv.quantize(source, output, format="fp8-block", dry_run=True).compatibility
    moeconv.quantize(source, output, format="fp8-block")
    assert moeconv.verify(output).compatibility == planned

    cells = {(cell.engine, cell.arch): cell for cell in planned}
    assert cells["vllm", "sm90"].tp == [1, 2, 4, 8]
    assert cells["sglang", "sm90"].tp == [1, 2, 4]
    assert cells["trtllm", "sm90"].tp == [1, 2, 4]
    assert cells["vllm", "sm90"].kernels == ["C3"]
    assert cells["vllm", "sm100"].kernels[0] == "T2"
    assert not cells["trtllm", "sm80"].loads

    exit_codes = {
        "--engine sglang --tp 4": 0,
        "--engine sglang --tp 8": 1,
        "--engine vllm --tp 8": 0,
        "--engine trtllm --arch sm80": 1,
        "--tp 3": 1,
    }
    for flags, exit_code in exit_codes.items():
        assert run("verify", output, "--headers-only", *flags.split()).exit_code == exit_code, flags


def test_the_command_prints_a_fault_once_and_exits_1(converted, tmp_path):
    folder = STRUCTURE["no input scales"].build(converted, tmp_path)
    result = run("verify", folder)
    assert result.exit_code == 1
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("FAULT"))
    for words in ("input-scale-missing", "and 23 more", "Remedy"):
        assert words in line

    (finding,) = json.loads(run("verify", folder, "--json").stdout)["findings"]
    assert (finding["code"], finding["severity"], finding["count"]) == ("input-scale-missing", "fault", 24)
    assert run("verify", converted("mxfp8")).exit_code == 0


def test_the_command_exits_2_when_it_cannot_judge(converted, tmp_path):
    faulty = STRUCTURE["no input scales"].build(converted, tmp_path / "faulty")
    awq = Case(None, "mxfp8", config=declare(quant_method="awq")).build(converted, tmp_path / "awq")
    assert run("verify", tmp_path / "absent").exit_code == 2
    assert run("verify", faulty, "--engine", "ollama").exit_code == 2
    assert run("verify", faulty, "--tp", "0").exit_code == 2
    assert run("verify", awq).exit_code == 2
    assert run("verify", faulty, "--source", tmp_path / "absent").exit_code == 2

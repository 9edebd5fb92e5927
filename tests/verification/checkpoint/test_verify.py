import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import moeconv
from moeconv.cli import main
from moeconv.verification.checkpoint.findings import kinds
from tests.support.checkpoints import edited, make_qwen, read_json
from tests.support.corpus import (
    AGAINST_SOURCE,
    STRUCTURE,
    UP,
    VALUES,
    Case,
    declare,
    drop,
    each,
    exchange,
    scale,
    set_byte,
    skip,
)
from tests.support.families import SETTINGS
from tests.support.faults import plant
from tests.support.static_fp8 import make_static
from tests.support.weights import FORMATS

ATTENTION = "model.layers.0.self_attn"


def codes(result, severity="fault"):
    return {finding.code for finding in result.findings if finding.severity == severity}


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.mark.parametrize("fmt", FORMATS)
def test_our_output_is_sound(qwen, converted, fmt):
    result = moeconv.verify(converted(fmt), source=qwen, device="cpu")
    assert result.sound and codes(result, "warning") <= {"tokenizer-missing", "unsupported"}
    assert [(check.name, check.ran) for check in result.checks] == [
        ("structure", True),
        ("values", True),
        ("source", True),
        ("kernel", False),
    ]
    assert moeconv.verify(converted(fmt)).sound


@pytest.mark.parametrize("name", SETTINGS)
def test_every_family_is_sound_before_and_after(family, converted, name):
    source = family(name)[0]
    expected = {"processor-missing"} if "vision_config" in read_json(source) else set()
    assert codes(moeconv.verify(source)) == expected
    assert codes(moeconv.verify(converted("mxfp4" if name == "gpt_oss" else "mxfp8", name), source=source)) == expected


@pytest.mark.parametrize("name", [*STRUCTURE, *VALUES])
def test_without_a_source(converted, name, tmp_path):
    case = (STRUCTURE | VALUES)[name]
    found = codes(moeconv.verify(case.build(converted, tmp_path), headers_only=name in STRUCTURE))
    assert found == {case.code, *case.also} - {None}


@pytest.mark.parametrize("name", AGAINST_SOURCE)
def test_against_the_source(qwen, family, converted, name, tmp_path):
    case = AGAINST_SOURCE[name]
    assert moeconv.verify(case.build(converted, tmp_path)).sound
    assert codes(moeconv.verify(tmp_path, source=family(case.family)[0] if case.family else qwen)) == {case.code}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (AGAINST_SOURCE["two experts"], "the source's expert 2"),
        (AGAINST_SOURCE["shuffled rows"], "rows are the source's in another order"),
        (AGAINST_SOURCE["a transposed matrix"], "transpose"),
        (AGAINST_SOURCE["halves that alternate"], "split wrongly"),
        (AGAINST_SOURCE["one block zeroed"], "at row 7"),
        (Case("", "fp8", each("weight_scale", lambda value: value * 2)), "times the source: a scale is wrong"),
        (VALUES["swizzled nvfp4"], "unswizzled"),
    ],
)
def test_a_mismatch_is_diagnosed(qwen, converted, case, words, tmp_path):
    assert any(
        words in finding.detail for finding in moeconv.verify(case.build(converted, tmp_path), source=qwen).findings
    )


@pytest.mark.parametrize(
    ("code", "case"),
    [
        ("expert-zero", Case(None, "mxfp8", lambda all: all[f"{UP}.weight"].view(torch.uint8).zero_())),
        ("kv-scales-missing", Case(None, "nvfp4", config=declare(kv_cache_scheme={"num_bits": 8}))),
        ("mtp-dropped", STRUCTURE["mtp dropped"]),
        ("second-rounding", Case(None, "fp8", scale(f"{UP}.weight_scale", 1.1))),
        ("scale-subnormal", Case(None, "nvfp4", set_byte(f"{UP}.weight_scale", 3))),
        ("input-scale-unset", Case(None, "nvfp4", each("input_scale", torch.ones_like))),
        ("input-scales-differ", Case(None, "nvfp4", scale(f"{UP}.input_scale", 2))),
        (
            "code-missing",
            Case(None, "mxfp8", config=lambda config: config.update(auto_map={"AutoConfig": "settings.Config"})),
        ),
    ],
)
def test_warnings_leave_it_sound(converted, code, case, tmp_path):
    result = moeconv.verify(case.build(converted, tmp_path))
    assert result.sound and codes(result, "warning") == {code}


def test_shards_and_their_index(converted, tmp_path):
    def verdict(name, damage):
        folder = shutil.copytree(converted("nvfp4", max_shard_size="400kB"), tmp_path / name)
        damage(folder, *sorted(folder.glob("*.safetensors"))[:2])
        result = moeconv.verify(folder)
        return codes(result) or codes(result, "warning") - {"tokenizer-missing"}

    def unlist(folder, *_):
        index = read_json(folder, "model.safetensors.index.json")
        del index["weight_map"][f"{UP}.weight"]
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    assert verdict("a", lambda _, first, __: first.unlink()) == {"file-missing"}
    assert verdict("b", lambda _, first, __: first.write_bytes(first.read_bytes()[:-1])) == {"file-damaged"}
    assert verdict("c", lambda _, first, second: save_file(load_file(first) | load_file(second), second)) == {
        "tensor-duplicated"
    }
    assert verdict("d", lambda _, first, __: save_file(dict(list(load_file(first).items())[1:]), first)) == {
        "index-mismatch"
    }
    assert verdict("e", unlist) == {"index-stale"}
    assert verdict("f", lambda folder, *_: (folder / "tokenizer_config.json").write_text("{")) == {"file-damaged"}


def test_a_fault_counts_only_for_the_engines_that_it_affects(converted, tmp_path):
    renamed = STRUCTURE["mxfp8 scales named _inv"].build(converted, tmp_path / "a")
    assert [moeconv.verify(renamed, engine=engine).sound for engine in (None, "vllm", "sglang")] == [False, False, True]
    groups = {"group_0": {"input_activations": None}}
    unlabelled = Case(None, "nvfp4", drop("input_scale"), declare(config_groups=groups)).build(
        converted, tmp_path / "c"
    )
    assert [moeconv.verify(unlabelled, engine=engine).sound for engine in ("vllm", "sglang")] == [True, False]
    folder = shutil.copytree(converted("nvfp4"), tmp_path / "b")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    by_default = moeconv.verify(folder)
    assert by_default.sound and "configs-disagree" in codes(by_default, "warning")
    assert codes(moeconv.verify(folder, engine="trtllm")) == {"configs-disagree"}


def test_faults_that_need_their_own_set_up(qwen, family, converted, tmp_path):
    def is_mtp(tensors):
        tensors |= {key.replace("model.layers.1", "model.layers.2"): value for key, value in tensors.items()}

    extra = edited(converted("nvfp4"), tmp_path / "a", is_mtp)
    assert codes(moeconv.verify(extra)) == {"mtp-quantized", "mtp-undeclared", "tensor-unexpected"}
    assert codes(moeconv.verify(converted("mxfp8", kernel="cutile", arch="sm90", packed=True))) == {"packed"}
    moeconv.convert(make_static(converted("fp8"), tmp_path / "b"), tmp_path / "c", dialect="compressed-tensors")
    assert codes(moeconv.verify(edited(tmp_path / "c", tmp_path / "d", scale(f"{UP}.input_scale", 2)))) == {
        "input-scales-differ"
    }
    narrow = edited(
        qwen, tmp_path / "e", lambda all: all.update({"model.layers.0.mlp.gate.weight": torch.ones(3, 256)})
    )
    assert codes(moeconv.verify(narrow)) == {"tensor-shape"}
    wide = make_qwen(tmp_path / "f", dtype=torch.float32)
    assert codes(moeconv.verify(qwen, source=wide), "warning") == {"tensor-cast", "tokenizer-missing"}


def test_a_config_or_a_source_that_does_not_fit(converted, tmp_path):
    greedy = edited(converted("mxfp8"), tmp_path / "a", config=lambda config: config.update(num_experts_per_tok=5))
    assert codes(moeconv.verify(greedy)) == {"config-mismatch"}
    other = make_qwen(tmp_path / "b", experts=2)
    assert codes(moeconv.verify(converted("mxfp8"), source=other)) == {
        "weights-differ",
        "tensor-changed",
        "config-changed",
    }


@pytest.mark.parametrize(
    ("expected", "change"),
    [
        (set(), None),
        ({"not-finite", "weights-differ"}, set_byte(f"{ATTENTION}.o_proj.weight_scale", 0x7F)),
        ({"input-scale-invalid"}, scale(f"{ATTENTION}.o_proj.input_scale", 0)),
        ({"global-scales-differ"}, scale(f"{ATTENTION}.k_proj.weight_scale_2", 1.02)),
        ({"weights-differ"}, exchange(f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj")),
    ],
)
def test_quantized_attention(speaking, whole_nvfp4, expected, change, tmp_path):
    assert codes(moeconv.verify(edited(whole_nvfp4, tmp_path, change), source=speaking("qwen3_moe"))) == expected


def test_a_routing_bias_that_was_released_narrow_is_no_fault(family, tmp_path):
    source = edited(family("deepseek_v3")[0], tmp_path / "in", each("correction_bias", torch.Tensor.bfloat16))
    moeconv.quantize(source, tmp_path / "out", format="mxfp8")
    assert moeconv.verify(tmp_path / "out").sound and moeconv.verify(source, source=source).sound
    assert codes(moeconv.verify(source, source=family("deepseek_v3")[0])) == {"routing-bias-narrowed"}


def test_the_kernel_depth(converted, simulated, monkeypatch):
    monkeypatch.setattr("moeconv.verification.checks.kernel_check.arch_of", lambda _: 100)
    assert moeconv.verify(converted("mxfp8"), device="cpu").checks[3].ran
    plant(monkeypatch, "halves")
    assert codes(moeconv.verify(converted("mxfp8"), device="cpu")) == {"kernel-mismatch"}


def test_the_table_of_tensor_parallel_sizes(tmp_path):
    source = make_qwen(tmp_path / "in", layers=1, experts=2, hidden=512, intermediate=1536)
    planned = moeconv.quantize(source, tmp_path / "out", format="fp8-block", dry_run=True).compatibility
    moeconv.quantize(source, tmp_path / "out", format="fp8-block")
    assert moeconv.verify(tmp_path / "out").compatibility == planned
    cells = {(cell.engine, cell.arch): cell for cell in planned}
    assert [cells[engine, "sm90"].tp for engine in ("vllm", "sglang", "trtllm")] == [[1, 2, 4, 8], [1, 2, 4], [1, 2, 4]]
    assert (cells["vllm", "sm90"].kernels, cells["vllm", "sm100"].kernels[0], cells["trtllm", "sm80"].loads) == (
        ["C3"],
        "T2",
        False,
    )
    flags = [
        "--engine sglang --tp 4",
        "--engine sglang --tp 8",
        "--engine vllm --tp 8",
        "--engine trtllm --arch sm80",
        "--tp 3",
    ]
    assert [run("verify", tmp_path / "out", "--headers-only", *each.split()).exit_code for each in flags] == [
        0,
        1,
        0,
        1,
        1,
    ]


def test_the_command(converted, tmp_path):
    folder = STRUCTURE["no input scales"].build(converted, tmp_path / "a")
    result = run("verify", folder)
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("FAULT"))
    assert result.exit_code == 1 and "input-scale-missing" in line and "and 23 more" in line and "Remedy" in line
    (finding,) = json.loads(run("verify", folder, "--json").stdout)["findings"]
    assert (finding["code"], finding["severity"], finding["count"]) == ("input-scale-missing", "fault", 24)
    assert run("verify", converted("mxfp8")).exit_code == 0
    awq = Case(None, "mxfp8", config=declare(quant_method="awq")).build(converted, tmp_path / "b")
    for words in (
        [tmp_path / "nothing"],
        [folder, "--engine", "ollama"],
        [folder, "--tp", "0"],
        [awq],
        [folder, "--source", tmp_path / "x"],
    ):
        assert run("verify", *words).exit_code == 2


@pytest.mark.parametrize("pattern", ["re:(", r"re:(.*)*(.*)*(.*)*(?:.|\w)*\1\2\3\d{9}", "re:(x{9999}){9999}"])
def test_hostile_patterns(converted, pattern, tmp_path):
    folder = Case(None, "mxfp4", config=skip(lambda _: [pattern])).build(converted, tmp_path)
    assert codes(moeconv.verify(folder)) in ({"config-invalid"}, {"over-limit"})


def test_inspect(converted):
    found = json.loads(run("inspect", converted("nvfp4"), "--json").stdout)
    assert (found["family"], found["formats"], found["dialect"], found["experts"]) == (
        "qwen3_moe",
        ["nvfp4"],
        "modelopt",
        4,
    )
    assert {each["weights"]: each["bits_per_weight"] for each in found["parts"]}["routed experts"] == 4.502
    assert "packed" in run("inspect", converted("mxfp8", kernel="cutile", arch="sm90", packed=True)).stdout


def test_every_code_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "verify.md").read_text()
    assert [code for code in kinds() if f"`{code}`" not in page] == []

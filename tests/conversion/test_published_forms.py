"""The forms in which flagships are published are read, verified and converted. The builders' values are the judge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moeconv
from moeconv import MoeconvError
from moeconv.models.model import open_model
from tests.support.checkpoints import assert_same_tensors, decode, load, quantization_config, read_json
from tests.support.published import FORMS, UNREAD_FORMS
from tests.support.releases import Release, split_experts
from tests.support.weights import relative_error

# Between them, these have each way to store a weight that no other test has.
QUICK_FORMS = ("deepseek-v4.1", "mimo-v2.5-mxfp4", "mistral-large-3-fp8", "step-5-nvfp4")


def pytest_generate_tests(metafunc):
    every_form = metafunc.config.getoption("--all-families")
    if "form" in metafunc.fixturenames:
        metafunc.parametrize("form", FORMS if every_form else QUICK_FORMS)
    if "unread_form" in metafunc.fixturenames:
        metafunc.parametrize("unread_form", UNREAD_FORMS if every_form else ["glm-5-quark-int4"])


def faults(folder, **options):
    findings = moeconv.verify(folder, **options).findings
    return [(finding.code, finding.tensor, finding.engines) for finding in findings if finding.severity == "fault"]


def changed(published, name, folder, change):
    """Save a copy of a form, after `change` has had its `Release`."""
    _, release = published(name)
    config = json.loads(json.dumps(release.config))
    copy = Release(config, dict(release.tensors), {}, dict(release.files), release.config_file, release.shard)
    change(copy)
    return copy.save(folder)


def without(tensors, word):
    return {name: tensor for name, tensor in tensors.items() if word not in name}


def test_a_release_is_sound_and_decodes_to_its_values(published, form, tmp_path):
    folder, release = published(form)
    assert faults(folder) == []
    plain = sum(tensor.numel() for tensor in release.unquantized().values())
    assert moeconv.inspect(folder).parameters == plain + sum(values.numel() for values in release.values.values())
    if not release.values:
        return
    moeconv.dequantize(folder, tmp_path)
    output = split_experts(Release({}, load(tmp_path))).tensors
    for name, values in release.values.items():
        # A reciprocal that is stored may move a product by one step of BF16.
        torch.testing.assert_close(output[name], values.bfloat16(), rtol=2**-7, atol=0, msg=name)
        assert (output[name] == values.bfloat16()).float().mean() > 0.99, name
    assert {tensor.itemsize for tensor in output.values()} <= {2, 4, 8}
    assert "quantization" not in (tmp_path / release.config_file).read_text()
    assert faults(tmp_path, source=folder) == []


def test_a_release_converts_to_sound_outputs(published, form, request, tmp_path):
    folder, _ = published(form)
    formats = ["nvfp4", "fp8-block"] if request.config.getoption("--all-families") else ["fp8-block"]
    for fmt in formats:
        report = moeconv.quantize(folder, tmp_path / fmt, format=fmt)
        assert report.format == fmt
        assert faults(tmp_path / fmt, source=folder) == []


def test_a_release_that_cannot_be_read_is_not_called_faulty(published, unread_form):
    with pytest.raises(MoeconvError, match="cannot read"):
        moeconv.verify(published(unread_form)[0])


@pytest.mark.parametrize(
    ("name", "setting"),
    [("deepseek-v4", {"moe_quant_algo": "INT4"}), ("deepseek-v4", {"experts_codebook": "lattice"})],
)
def test_unreadable_experts_beside_readable_linears_are_no_fault(published, name, setting, tmp_path):
    def change(release):
        release.config["quantization_config"] |= setting
        for scale in release.matching(r"\.experts\..*scale$"):
            release.tensors[scale] = torch.ones(3, 3)
            release.rename(scale, scale.replace(".scale", ".weight_scale"))

    with pytest.raises(MoeconvError, match="cannot read"):
        moeconv.verify(changed(published, name, tmp_path, change), headers_only=True)


def test_a_newer_family_in_an_older_ones_form_is_no_fault(published, tmp_path):
    def as_deepseeks(release):
        release.config["model_type"] = "newer"
        release.rename("weight_scale_inv$", "scale")

    assert faults(changed(published, "glm-5-fp8", tmp_path / "a", as_deepseeks), headers_only=True) == []
    folder = changed(
        published, "mistral-large-3-fp8", tmp_path / "b", lambda release: release.config.update(model_type="newer")
    )
    with pytest.raises(MoeconvError, match="cannot read"):
        moeconv.verify(folder, headers_only=True)


def test_deepseek_v4_to_nvfp4_is_exact_and_keeps_the_rest(published, tmp_path):
    folder, release = published("deepseek-v4")
    report = moeconv.quantize(folder, tmp_path / "nvfp4", format="nvfp4")
    output = load(tmp_path / "nvfp4")
    assert {layer.fidelity for layer in report.layers} == {"exact"}
    for name in release.matching(r"^layers\..*\.experts\..*weight$"):
        assert torch.equal(output[name], release.tensors[name].view(torch.uint8))
        assert torch.equal(decode(output, name.removesuffix(".weight")), release.values[name].double())
    rest = {
        name: tensor for name, tensor in release.tensors.items() if name.startswith("mtp") or ".experts." not in name
    }
    assert_same_tensors({name: output[name] for name in rest}, rest)
    nvidias = published("deepseek-v4-nvfp4")[1]
    assert output.keys() == nvidias.tensors.keys()
    for key in ("quant_method", "weight_block_size", "moe_quant_algo", "quant_algo", "group_size"):
        assert quantization_config(tmp_path / "nvfp4")[key] == nvidias.config["quantization_config"][key]
    assert faults(tmp_path / "nvfp4", source=folder) == []


@pytest.mark.parametrize(
    ("name", "fmt", "expert_dtype"), [("deepseek-v4", "fp8-block", "fp8"), ("deepseek-v4-base", "mxfp4", "fp4")]
)
def test_deepseek_v4s_config_follows_its_experts(published, name, fmt, expert_dtype, tmp_path):
    folder, release = published(name)
    moeconv.quantize(folder, tmp_path, format=fmt)
    assert read_json(tmp_path)["expert_dtype"] == expert_dtype
    assert "moe_quant_algo" not in quantization_config(tmp_path)
    assert_same_tensors(without(load(tmp_path), ".experts."), without(release.tensors, ".experts."))


@pytest.mark.parametrize(
    ("name", "change", "engines"),
    [
        ("deepseek-v4-base", lambda config: config.pop("expert_dtype"), ["vllm"]),
        ("deepseek-v4-nvfp4", lambda config: config["quantization_config"].pop("group_size"), ["sglang"]),
        (
            "deepseek-v4",
            lambda config: config["quantization_config"].update(moe_quant_algo="NVFP4"),
            ["vllm", "sglang"],
        ),
    ],
)
def test_a_config_that_names_other_experts_is_a_fault(published, name, change, engines, tmp_path):
    folder = changed(published, name, tmp_path, lambda release: change(release.config))
    assert faults(folder, headers_only=True) == [("config-mismatch", "config.json", engines)]


def test_a_lost_scale_is_a_fault(published, tmp_path):
    folder = changed(published, "deepseek-v4", tmp_path, lambda release: release.drop(r"1\.ffn\.experts\.2\.w1\.scale"))
    assert [code for code, _, _ in faults(folder, headers_only=True)] in (["tensor-incomplete"], ["tensor-shape"])


def test_mimos_fused_attention_is_copied_or_refused(published, tmp_path):
    folder, release = published("mimo-v2.5-fp8")
    moeconv.quantize(folder, tmp_path / "mxfp4", format="mxfp4")
    assert quantization_config(tmp_path / "mxfp4")["store_dtype"] == "mxfp4"
    assert_same_tensors(without(load(tmp_path / "mxfp4"), ".experts."), without(release.tensors, ".experts."))
    with pytest.raises(MoeconvError, match=r"stored by training rank.*fp8-block, mxfp4"):
        moeconv.quantize(folder, tmp_path / "mxfp8", format="mxfp8")
    with pytest.raises(MoeconvError, match="stored by training rank"):
        moeconv.convert(folder, tmp_path / "other", dialect="compressed-tensors")


def test_mimos_blocks_restart_even_where_one_grid_would_fit(published, tmp_path):
    """Two chunks of 200 rows have four rows of scales, and so has one matrix of 400."""
    name = "model.layers.0.self_attn.qkv_proj.weight"

    def change(release):
        release.tensors[name] = torch.ones(400, 512).to(torch.float8_e4m3fn)
        release.tensors[f"{name}_scale_inv"] = torch.arange(1.0, 5)[:, None].expand(4, 4)

    values = open_model(changed(published, "mimo-v2.5-fp8", tmp_path, change)).read(name)
    assert values[:, 0].tolist() == [1] * 128 + [2] * 72 + [3] * 128 + [4] * 72


def test_a_kept_config_gets_the_skip_entries_that_it_lacks(published, tmp_path):
    def shorten(release):
        release.config["quantization_config"]["ignored_layers"] = ["lm_head"]

    folder = changed(published, "mimo-v2.5-fp8", tmp_path / "source", shorten)
    assert {code for code, _, _ in faults(folder, headers_only=True)} == {"not-skipped"}
    moeconv.quantize(folder, tmp_path / "output", format="mxfp4")
    assert faults(tmp_path / "output", headers_only=True) == []


def test_exponents_may_be_stored_as_floats(published, tmp_path):
    def widen(release):
        for name in release.matching(r"\.experts\..*_inv$"):
            release.tensors[name] = release.tensors[name].float()

    folder = changed(published, "ling-3-mxfp4", tmp_path, widen)
    name = "model.layers.2.mlp.experts.1.up_proj.weight"
    assert torch.equal(open_model(folder).read(name), published("ling-3-mxfp4")[1].values[name])
    assert faults(folder, headers_only=True) == []


def test_a_lookup_table_is_kept_and_declared(published, tmp_path):
    folder, release = published("qwen4-fp8")
    moeconv.quantize(folder, tmp_path, format="nvfp4")
    table = {name: release.tensors[name] for name in release.matching(r"\.ngram_embedding\.")}
    assert_same_tensors({name: tensor for name, tensor in load(tmp_path).items() if name in table}, table)
    assert faults(tmp_path, headers_only=True) == []

    config = read_json(tmp_path)
    assert config["text_config"].pop("ple_embedding_dtype") == "float8_e4m3fn"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [code for code, _, _ in faults(tmp_path, headers_only=True)] == ["config-mismatch"]


def test_a_lookup_table_is_decoded_in_bands(published, monkeypatch, tmp_path):
    monkeypatch.setattr("moeconv.models.dialects.stored._WEIGHTS_IN_A_BAND", 100 * 64)
    folder, release = published("deepseek-v4.1")
    name = "layers.1.engram.embed.weight"
    assert len(open_model(folder).weights[name].bands()) == 3
    report = moeconv.dequantize(folder, tmp_path)
    assert torch.equal(load(tmp_path)[name].float(), release.values[name])
    assert any("do not serve this output" in warning for warning in report.warnings)


def test_minimaxs_linears_stay_beside_nvfp4_experts(published, tmp_path):
    folder, release = published("minimax-m3-mxfp8")
    moeconv.quantize(folder, tmp_path, format="nvfp4")
    assert_same_tensors(without(load(tmp_path), "experts."), without(release.tensors, "experts."))
    layers = quantization_config(tmp_path)["quantized_layers"]
    assert layers["language_model.model.layers.0.self_attn.o_proj"]["quant_algo"] == "MXFP8"
    assert faults(tmp_path, headers_only=True) == []


def test_linears_are_decoded_unless_every_target_loads_the_mix(published, tmp_path):
    folder, _ = published("glm-5-fp8")

    def plan(engine):
        report = moeconv.quantize(folder, tmp_path, format="nvfp4", engine=engine, dry_run=True)
        return report, sum(change.matrices for change in report.changes if change.format == "bf16")

    both, decoded = plan(None)
    assert any("decoded to BF16" in text and "--engine vllm or sglang" in text for text in both.warnings)
    assert plan("sglang")[1] == 0 < plan("vllm")[1] < decoded / 2


def test_convert_respells_experts_for_the_engine(published, tmp_path):
    folder, release = published("glm-5-fp8")
    moeconv.quantize(folder, tmp_path / "vllm", format="mxfp4", engine="vllm")
    moeconv.convert(tmp_path / "vllm", tmp_path / "sglang", engine="sglang")
    assert quantization_config(tmp_path / "vllm")["store_dtype"] == "mxfp4"
    assert "store_dtype" not in quantization_config(tmp_path / "sglang")
    assert quantization_config(tmp_path / "sglang")["routed_experts_quant_method"] == "mxfp4"
    before, after = load(tmp_path / "vllm"), load(tmp_path / "sglang")
    module = "model.layers.4.mlp.experts.1.up_proj"
    assert torch.equal(after[f"{module}.weight_scale_inv"].view(torch.uint8), before[f"{module}.weight_scale"])
    assert_same_tensors(without(after, ".experts."), without(release.tensors, ".experts."))


def test_steps_experts_stay_in_three_stacks(published, tmp_path):
    folder, release = published("step-5")
    moeconv.quantize(folder, tmp_path, format="nvfp4", engine="vllm")
    output, nvidias = load(tmp_path), published("step-5-nvfp4")[1].tensors
    assert {name: tensor.shape for name, tensor in output.items()} == {name: nvidias[name].shape for name in nvidias}
    module = "model.layers.2.moe.up_proj"
    third = {name: tensor[2] for name, tensor in output.items() if name.startswith(module)}
    assert relative_error(decode(third, module), release.tensors[f"{module}.weight"][2]) < 0.11


def test_a_mistral_model_stays_one(published, tmp_path):
    folder, _ = published("mistral-large-3-fp8")
    options = {"format": "nvfp4", "max_shard_size": "4MB"}
    report = moeconv.quantize(folder, tmp_path, **options)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == report.files
    assert {"params.json", "consolidated.safetensors.index.json"} <= set(names)
    assert not any(name.startswith(("config.json", "model")) for name in names)
    for name, shard in read_json(tmp_path, "consolidated.safetensors.index.json")["weight_map"].items():
        if name.endswith("experts.0.w1.weight"):
            assert shard.startswith("consolidated-0000") and name in load_file(tmp_path / shard)
    params = read_json(tmp_path, "params.json")
    assert params.keys() ^ read_json(folder, "params.json").keys() == {"quantization", "quantization_config"}

    assert moeconv.quantize(folder, tmp_path, **options).fingerprint == report.fingerprint
    with pytest.raises(MoeconvError, match="holds an earlier conversion"):
        moeconv.quantize(folder, tmp_path, format="mxfp8")


def test_an_unfinished_mistral_model_has_no_config_and_resumes(published, monkeypatch, tmp_path):
    folder, _ = published("mistral-large-3")
    rename = type(tmp_path).rename

    def fail_at_the_config(path, target):
        if target.name == "params.json":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "rename", fail_at_the_config)
        moeconv.quantize(folder, tmp_path, format="mxfp8")
    assert (tmp_path / "consolidated.safetensors").exists() and not (tmp_path / "params.json").exists()
    moeconv.quantize(folder, tmp_path, format="mxfp8")
    assert faults(tmp_path, source=folder) == []


def test_a_folder_with_both_layouts_uses_one(published, qwen, tmp_path):
    both = shutil.copytree(published("mistral-large-3")[0], tmp_path / "both")
    shutil.copy(qwen / "config.json", both)
    report = moeconv.quantize(both, tmp_path / "out", format="mxfp8", include="*", dry_run=True)
    assert report.source.family == "mistral_large3" and "config.json" not in report.files

    shutil.copytree(qwen, both, dirs_exist_ok=True)
    report = moeconv.quantize(both, tmp_path / "out", format="mxfp8", include="*", dry_run=True)
    assert report.source.family == "qwen3_moe"
    assert not any(name.startswith(("consolidated", "params")) for name in report.files)


def test_a_mistral_model_is_pushed_and_read_back(published, converted, hub):
    folder, _ = published("mistral-large-3-fp8")
    moeconv.push(converted("mxfp8"), "owner/quantized")
    publication = moeconv.push(folder, "owner/quantized")
    assert {"params.json", "consolidated.safetensors"} <= set(publication.files)
    assert {"config.json", "model.safetensors"} <= set(publication.deleted)
    assert moeconv.inspect("owner/quantized").formats == ["fp8-static"]


def test_a_mistral_model_is_packed_and_restored(published, tmp_path):
    folder, release = published("mistral-large-3-nvfp4")
    moeconv.pack(folder, tmp_path / "packed", kernel="trtllm", arch="sm100")
    moeconv.unpack(tmp_path / "packed", tmp_path / "restored")
    assert read_json(tmp_path / "restored", "params.json") == release.config
    assert_same_tensors(load(tmp_path / "restored"), release.tensors)

"""SGLang loads some families' shared expert into a routed slot, where another format loads and answers nonsense."""

import pytest

import moeconv
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import Recipe
from moeconv.models.model import open_model
from tests.engines.loaders.outputs import write_hollow
from tests.support import releases
from tests.support.checkpoints import edited
from tests.support.zoo import EXPERTS, HIDDEN

FLAG = "--disable-shared-experts-fusion"
FUSING = ["glm5_next", "glm4_moe_lite", "glm4v_moe", "bailing_hybrid", "dots3_note", "minicpm5_moe", "minimax_m3_vl"]


def plan(folder, fmt, **keys):
    return plan_quantization(open_model(folder), Recipe(format=fmt, **keys))


def quantizes_shared_experts(planned):
    return any("shared_expert" in name and "scale" in name for name in planned.shards.tensors)


def is_faulted(folder):
    findings = moeconv.verify(folder, engine="sglang", headers_only=True).findings
    return any((finding.code, finding.severity) == ("shared-expert-fusion", "fault") for finding in findings)


def assert_takes_the_safe_side(source, tmp_path):
    safe, unsafe = plan(source, "mxfp8"), plan(source, "mxfp8", shared_experts="bf16")
    assert quantizes_shared_experts(safe) and safe.serve_flags["sglang"] == []
    assert unsafe.serve_flags["sglang"] == [FLAG]
    assert not is_faulted(write_hollow(safe, tmp_path / "safe"))
    assert is_faulted(write_hollow(unsafe, tmp_path / "unsafe"))


@pytest.mark.parametrize("name", FUSING)
def test_quantize_takes_the_safe_side_and_verify_faults_the_other(zoo, name, tmp_path):
    assert_takes_the_safe_side(zoo(name), tmp_path)


def test_glm5_is_fused_only_with_256_experts(zoo, tmp_path):
    assert not quantizes_shared_experts(plan(zoo("glm_moe_dsa"), "fp8-block"))
    release = releases.from_zoo(zoo, "glm_moe_dsa")
    for name in release.matching(r"\.experts\.0\."):
        release.tensors |= {name.replace(".0.", f".{e}."): release.tensors[name] for e in range(EXPERTS, 256)}
    for router in release.matching(r"\.mlp\.gate\.weight"):
        release.add(router, 256, HIDDEN)
        release.add(router.replace("weight", "e_score_correction_bias"), 256)
    release.config["n_routed_experts"] = 256
    assert_takes_the_safe_side(release.save(tmp_path / "source"), tmp_path)


@pytest.mark.parametrize(
    ("name", "dialect", "entry"),
    [
        ("glm4_moe_lite", "modelopt", None),
        ("glm5_next", "modelopt", "*.shared_experts*"),
        ("bailing_hybrid", "compressed-tensors", "re:.*shared_experts.*"),
    ],
)
def test_some_classes_see_a_skipped_shared_expert_only_under_a_pattern(zoo, name, dialect, entry, tmp_path):
    unsafe = plan(zoo(name), "nvfp4", dialect=dialect, shared_experts="bf16")
    folder = write_hollow(unsafe, tmp_path / "names")
    if entry:
        assert is_faulted(folder)
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
        folder = edited(
            folder, tmp_path / "pattern", config=lambda config: config["quantization_config"]["ignore"].append(entry)
        )
    assert not is_faulted(folder)


@pytest.mark.parametrize("has_shared_expert", [True, False])
def test_an_unknown_family_is_served_without_fusion_and_no_engine_is_verified(family, has_shared_expert, tmp_path):
    known = family("qwen2_moe" if has_shared_expert else "qwen3_moe")[0]
    source = edited(known, tmp_path / "source", config=lambda config: config.update(model_type="novel_moe"))
    report = moeconv.quantize(source, tmp_path / "output", format="mxfp8")
    assert (FLAG in report.serve["sglang"]) == has_shared_expert
    result = moeconv.verify(tmp_path / "output", headers_only=True)
    assert result.unknown == ["vllm", "sglang"]
    assert not any(cell.loads for cell in result.compatibility)

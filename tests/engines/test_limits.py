"""What the engines' kernels and loaders cannot do shows in the serve command, in the warnings and in `verify`."""

import pytest

import moeconv
from moeconv import MoeconvError, schema
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import Recipe
from moeconv.engines import limits, trials
from moeconv.engines.registry import ENGINES
from moeconv.models.dialects.scheme import schemes_of
from moeconv.models.families.registry import known_families
from moeconv.models.globs import matches
from moeconv.models.model import open_model
from moeconv.numerics.formats import all_formats
from tests.engines.loaders.outputs import plan_in, write_hollow
from tests.support.checkpoints import edited, make_qwen
from tests.support.edits import configure

SCHEMES = [scheme for fmt in all_formats().values() for scheme in schemes_of(fmt)]


def plan(folder, fmt, **keys):
    return plan_quantization(open_model(folder), Recipe(format=fmt, **keys))


@pytest.fixture
def written(tmp_path):
    """Writes the headers of an output, even of one that `quantize` refuses."""

    def write(source, fmt, **keys):
        planned = plan_in(schemes_of(all_formats()[fmt])[0], open_model(source), Recipe(format=fmt, **keys))
        return write_hollow(planned, tmp_path / f"output {len(list(tmp_path.iterdir()))}")

    return write


def found(folder, engine, **options):
    """The findings about one engine, by code."""
    findings = moeconv.verify(folder, engine=engine, headers_only=True, **options).findings
    return {finding.code: finding for finding in findings if finding.engines == [engine]}


def row(folder, engine):
    """The engine's cells, by generation."""
    table = moeconv.verify(folder, headers_only=True).compatibility
    return {cell.arch: cell for cell in table if cell.engine == engine}


def serving(folder, engine):
    return [arch for arch, cell in row(folder, engine).items() if cell.loads]


def test_every_limit_is_about_a_scheme_and_families_that_exist():
    assert schema.read_toml(trials.TRIALS.with_name("limits.toml")).keys() <= ENGINES.keys()
    for name in ENGINES:
        for limit in limits.limits_of(name):
            assert any(matches(scheme.label, limit.schemes) for scheme in SCHEMES), limit.reason
            assert {*limit.families, *limit.except_families} <= known_families().keys()


def test_every_trial_is_of_a_family_and_a_scheme_that_refer_to_it():
    for name, families in schema.read_toml(trials.TRIALS).items():
        referred_to = {ENGINES[name].scheme_rule(scheme).trial for scheme in SCHEMES} - {None}
        assert families["qwen3_moe"].keys() == referred_to
        for family, tables in families.items():
            assert ENGINES[name].family_rule(known_families()[family]).loads and tables.keys() <= referred_to
            for trial in (trials.trial_of(name, family, key) for key in tables):
                assert not set(trial.loads) & set(trial.refuses)


@pytest.mark.parametrize("fmt", ["int4", "int4-g64", "int8", "fp8-channel"])
def test_a_family_that_no_loader_has_seen_in_a_format_is_unknown(qwen, written, fmt, monkeypatch):
    folder = written(qwen, fmt)
    assert moeconv.verify(folder, headers_only=True).unknown == []
    assert plan(qwen, fmt).warnings == []
    monkeypatch.setattr("moeconv.engines.obstacles.trial_of", lambda *names: trials.Trial())
    assert moeconv.verify(folder, headers_only=True).unknown == ["vllm", "sglang"]
    assert serving(folder, "vllm") == []
    assert "does not know whether this output loads in vLLM or SGLang" in plan(qwen, fmt).warnings[0]


def test_a_loader_may_take_the_experts_and_not_the_attention(zoo, written):
    source = zoo("deepseek_v4")
    assert "sglang" in plan(source, "int4").serve_flags
    planned = plan(source, "int4", attention="same")
    assert "sglang" not in planned.serve_flags
    assert any("does not load this family's attention in int4" in warning for warning in planned.warnings)
    assert found(written(source, "int4", attention="same"), "sglang")["unsupported"].severity == "fault"


@pytest.mark.parametrize("fmt", ["int4", "int4-g128", "fp8-channel"])
def test_vllm_needs_triton_for_router_weights_on_the_input(zoo, qwen, written, fmt):
    source = zoo("llama4")
    planned = plan(source, fmt)
    assert (planned.serve_flags["vllm"], plan(qwen, fmt).serve_flags["vllm"]) == (["--moe-backend", "triton"], [])
    assert any("--moe-backend triton, or its answers will be wrong" in warning for warning in planned.warnings)
    folder = written(source, fmt)
    finding = found(folder, "vllm", arch="sm90")["wrong-without-flags"]
    assert finding.severity == "fault" and "--moe-backend triton" in finding.detail
    assert serving(folder, "vllm") == (["sm89", "sm120"] if fmt == "fp8-channel" else [])


def test_an_output_that_needs_flags_is_written_with_them_in_its_command(zoo, tmp_path):
    report = moeconv.quantize(zoo("llama4"), tmp_path, format="int4", engine="vllm", dry_run=True)
    assert report.serve["vllm"].endswith(" --moe-backend triton") and not report.faults


def test_a_format_that_every_engine_gets_wrong_is_refused(zoo):
    with pytest.raises(MoeconvError, match=r"No engine loads int4a8 for llama4.*router weights"):
        plan(zoo("llama4"), "int4a8")


def test_sglang_needs_triton_for_a_clamp_that_marlin_would_lose(zoo, written, tmp_path):
    source = zoo("bailing_hybrid")
    assert plan(source, "int4").serve_flags["sglang"] == ["--moe-runner-backend", "triton"]
    assert "sglang" not in plan(source, "int4-g64").serve_flags
    assert "wrong-without-flags" in found(written(source, "int4"), "sglang")
    assert plan(zoo("minimax_m3_vl"), "int4").serve_flags["sglang"] == ["--moe-runner-backend", "triton"]
    assert plan(zoo("deepseek_v4"), "int4").serve_flags["sglang"] == []  # its clamp does reach Marlin
    unclamped = edited(source, tmp_path / "unclamped", config=configure(expert_swiglu_limit_list=[0] * 4))
    assert plan(unclamped, "int4").serve_flags["sglang"] == []


def test_sglang_has_no_integer_experts_without_a_gate(family, written):
    source = family("nemotron_h")[0]
    planned = plan(source, "int4")
    assert list(planned.serve_flags) == ["vllm"]
    assert any("it builds integer experts only with a gate" in warning for warning in planned.warnings)
    assert found(written(source, "int8"), "sglang")["unsupported"].severity == "fault"


def test_sglang_takes_int8_through_its_own_method(qwen, written):
    assert plan(qwen, "int8").serve_flags == {"vllm": [], "sglang": ["--quantization", "w8a8_int8"]}
    folder = written(qwen, "int8")
    assert found(folder, "sglang")["needs-flags"].severity == "warning"
    assert row(folder, "sglang")["sm80"].flags == ["--quantization", "w8a8_int8"]
    assert list(plan(qwen, "int8", keep_first_layers=1).serve_flags) == ["vllm"]


def test_flags_that_only_some_gpus_need_are_not_in_the_command(qwen, written):
    planned = plan(qwen, "int8", attention="same")
    assert planned.serve_flags["vllm"] == []
    assert any(warning.endswith("Serve it there with --linear-backend triton.") for warning in planned.warnings)
    cells = row(written(qwen, "int8", attention="same"), "vllm")
    assert (cells["sm90"].flags, cells["sm100"].flags) == ([], ["--linear-backend", "triton"])


def test_sglang_mixes_int4_experts_only_with_int4(qwen, written):
    assert "sglang" in plan(qwen, "int4", attention="int4-g128", keep_first_layers=1).serve_flags
    assert "sglang" in plan(qwen, "fp8-channel", attention="int4").serve_flags
    assert "sglang" not in plan(qwen, "int4", attention="fp8-channel").serve_flags
    with pytest.raises(MoeconvError, match="SGLang takes experts of packed integers only if"):
        plan(qwen, "int4", attention="fp8-channel", engine="sglang")
    assert "unsupported" in found(written(qwen, "int4", attention="fp8-channel"), "sglang")


def test_linears_in_a_mix_are_unknown_in_sglang_for_most_families(family, written):
    source = family("glm4_moe")[0]
    assert found(written(source, "fp8-channel", attention="same"), "sglang") == {}
    assert list(found(written(source, "fp8-channel", attention="int4"), "sglang")) == ["engine-unknown"]


@pytest.mark.parametrize(("hidden", "width", "fits"), [(256, 512, True), (256, 384, False), (384, 256, False)])
def test_vllm_needs_multiples_of_256_for_int4a8(written, hidden, width, fits, tmp_path):
    source = make_qwen(tmp_path / "source", hidden=hidden, intermediate=width)
    assert ("vllm" in plan(source, "int4a8").serve_flags) == fits
    cells = row(written(source, "int4a8"), "vllm")
    assert cells["sm90"].tp == ([1, 2] if fits else [])
    assert (cells["sm80"].known, cells["sm100"].known) == (True, not fits)
    if not fits:
        with pytest.raises(MoeconvError, match=f"multiples of 256; .* are {hidden} and {width}"):
            plan(source, "int4a8", engine="vllm")


def test_the_generations_that_sglang_serves(qwen, written):
    assert serving(written(qwen, "int4a8"), "sglang") == ["sm90"]
    assert serving(written(qwen, "fp8-channel"), "sglang") == ["sm89", "sm90", "sm100", "sm120"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_groups_that_straddle_ranks_are_named(written, engine, tmp_path):
    source = make_qwen(tmp_path / "source", intermediate=384)
    assert found(written(source, "int4-g64"), engine, tp=2) == {}
    finding = found(written(source, "int4-g128"), engine, tp=2)["does-not-split"]
    assert finding.severity == "fault" and finding.detail.endswith("Its groups of 128 would straddle ranks.")


def test_the_groups_of_attentions_output_projection_may_straddle_ranks(family, written):
    source = family("qwen3_moe")[0]  # four heads of 64
    assert found(written(source, "fp8-channel", attention="int4-g64"), "vllm", tp=4) == {}
    finding = found(written(source, "fp8-channel", attention="int4-g128"), "vllm", tp=4)["does-not-split"]
    assert finding.tensor.endswith(".o_proj") and "straddle" in finding.detail


def test_a_share_of_whole_groups_may_be_too_small_for_a_kernel(family, written):
    folder = written(family("qwen3_moe")[0], "int4")  # a width of 128
    assert (row(folder, "vllm")["sm80"].tp, row(folder, "sglang")["sm80"].tp) == ([1, 2, 4], [1, 2])
    assert "--moe-runner-backend triton" in found(folder, "sglang", tp=4)["needs-flags"].detail


@pytest.mark.parametrize(("name", "is_spared"), [("qwen3_next", True), ("glm4_moe", False)])
def test_int4_spares_a_shared_expert_where_sglang_heeds_the_skip_list(family, written, name, is_spared):
    planned = plan(family(name)[0], "int4")
    assert any("shared_expert" in name and "scale" in name for name in planned.shards.tensors) != is_spared
    assert planned.serve_flags["sglang"] == []
    assert found(written(family(name)[0], "int4"), "sglang") == {}


def test_tensorrt_llm_is_unknown_for_int4_and_is_offered_only_on_request(qwen, written):
    assert "trtllm" not in plan(qwen, "int4").serve_flags
    assert "trtllm" in plan(qwen, "int4", engine="trtllm").serve_flags
    assert not any(cell.known for cell in row(written(qwen, "int4"), "trtllm").values())


@pytest.mark.parametrize("stacked_family", ["dbrx", "zaya"])
def test_a_refused_format_is_answered_with_formats_that_convert(zoo, tmp_path, stacked_family):
    with pytest.raises(MoeconvError, match=r"No engine loads int4 .*Choose one of: ") as refusal:
        moeconv.quantize(zoo(stacked_family), tmp_path, format="int4", dry_run=True)
    for name in str(refusal.value).split("Choose one of: ")[1].rstrip(".").split(", "):
        moeconv.quantize(zoo(stacked_family), tmp_path, format=name, dry_run=True)

import pytest

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import edited, load
from tests.support.edits import configure, drop


def renamed(source, folder, **settings):
    return edited(source, folder, config=lambda config: config.update(model_type="novel_moe", **settings))


def test_standard_names_convert_with_a_notice(qwen, tmp_path):
    report = moeconv.quantize(renamed(qwen, tmp_path / "in"), tmp_path / "out", format="mxfp8")
    assert "novel_moe is unknown" in report.warnings[0]
    assert len(report.layers) == 2


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mixtral", {}, "does not guess"),
        ("gpt_oss", {}, "does not guess"),
        ("granitemoe", {}, "no experts that moeconv can find"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "activation 'gelu'"),
    ],
)
def test_anything_ambiguous_is_refused(family, name, settings, message, tmp_path):
    with pytest.raises(MoeconvError, match=f"{message}.*--family"):
        moeconv.quantize(renamed(family(name)[0], tmp_path / "in", **settings), tmp_path / "out", format="mxfp8")


@pytest.mark.parametrize(
    "text",
    [
        '[novel_moe]\nextends = "mixtral"',
        '\ufeffversion = 1\r\n[Novel_MoE]\r\nBlock = "block_sparse_moe"\r\ngate = "w1"\r\nup = "w3"\r\ndown = "w2"\r\n',
    ],
)
def test_a_family_from_a_file(family, converted, text, tmp_path):
    (tmp_path / "family.toml").write_bytes(text.encode())
    source = renamed(family("mixtral")[0], tmp_path / "in")
    moeconv.quantize(source, tmp_path / "out", format="mxfp8", family=tmp_path / "family.toml")
    assert load(tmp_path / "out").keys() == load(converted("mxfp8", "mixtral")).keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[other]", r"no table \[novel_moe\]"),
        ("[novel_moe]\nblok = 'x'", "Did you mean block"),
        ("up = 'x'", "outside a table"),
    ],
)
def test_a_faulty_family_file(qwen, text, message, tmp_path):
    (tmp_path / "family.toml").write_text(text)
    with pytest.raises(MoeconvError, match=f"family.toml.*{message}"):
        moeconv.quantize(
            renamed(qwen, tmp_path / "in"), tmp_path / "out", format="mxfp8", family=tmp_path / "family.toml"
        )


def test_a_wrong_name_is_blamed_on_the_family_file(qwen, tmp_path):
    (tmp_path / "family.toml").write_text('[qwen3_moe]\ndown = "w2"')
    with pytest.raises(MoeconvError, match=r"w2.weight.* is absent. Check that the table \[qwen3_moe\]"):
        moeconv.inspect(qwen, family=tmp_path / "family.toml")


@pytest.mark.parametrize(
    ("tensors", "config", "remedy"),
    [
        (drop("experts.1.down_proj"), None, "save it again from the whole model"),
        (None, configure(num_experts=3, num_local_experts=3), "gives 3 experts. Correct that number"),
        (None, configure(hidden_act="mish"), "cannot compute"),
    ],
)
def test_no_remedy_is_offered_that_cannot_help(qwen, tensors, config, remedy, tmp_path):
    with pytest.raises(MoeconvError, match=remedy) as refusal:
        moeconv.inspect(edited(qwen, tmp_path / "in", tensors, config))
    assert "--family" not in str(refusal.value) and "ownload" not in str(refusal.value)

import pytest

import moeconv
from moeconv import MoeconvError
from tests.support.checkpoints import edited, load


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

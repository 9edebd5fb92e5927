"""The published forms, and what `quantize` makes of them, through vLLM's and SGLang's own loaders."""

import pytest

import moeconv
from tests.engines.loaders.engine_load import verdicts
from tests.engines.loaders.sources import source_release
from tests.support.published import FORMS
from tests.support.releases import split_experts
from tests.support.text import WORDS, with_tokenizer

# A form, the new format of its experts, and the one engine that is asked for, if any.
CONVERSIONS = [
    ("deepseek-v4", "nvfp4", None),
    ("deepseek-v4", "fp8-block", None),
    ("deepseek-v4-base", "mxfp4", None),
    ("deepseek-v4-base", "nvfp4", None),
    ("deepseek-v4.1", "nvfp4", None),
    ("glm-5-fp8", "mxfp4", "sglang"),
    ("glm-5-fp8", "mxfp4", "vllm"),
    ("glm-5-fp8", "nvfp4", None),
    ("glm-5-fp8", "nvfp4", "sglang"),
    ("glm-5-fp8", "nvfp4", "vllm"),
    ("kimi-k3", "nvfp4", None),
    ("ling-3-mxfp4", "fp8-block", None),
    ("mimo-v2.5-fp8", "mxfp4", None),
    ("mimo-v2.5-mxfp4", "nvfp4", None),
    ("minimax-m3-mxfp8", "nvfp4", None),
    ("mistral-large-3", "fp8-block", None),
    ("mistral-large-3-fp8", "nvfp4", None),
    ("qwen3.5-fp8", "nvfp4", "sglang"),
    ("qwen3.5-fp8", "nvfp4", "vllm"),
    ("qwen4-fp8", "nvfp4", None),
    ("step-5", "fp8-block", None),
    ("step-5", "nvfp4", None),
]
# Where an engine needs another tiny model than the family's usual one.
SOURCES = {("deepseek_v41", "vllm"): "deepseek_v41-tower", ("step5", "sglang"): "step5-one-key-head"}
UNJUDGED = {
    # SGLang chooses this form's method while it reads its command line, which the judge does not run.
    ("minimax-m3.1", "sglang"),
    # The judge overwrites the input scales that SGLang compares. `test_other_dialects.py` loads the rest.
    ("glm-5-w4afp8", "sglang"),
}
# The loaders fail these here, perhaps only through the judge, so moeconv must not say that they load.
UNKNOWN = {("qwen3.5-gptq", "vllm"), ("qwen3.5-gptq", "sglang"), ("qwen3.5-awq", "sglang")}


def write_form(zoo, name, engine, folder):
    """The form, made from the model that has everything which the engine needs to build it."""
    form = FORMS[name]
    release = form.model(zoo)
    engram = {name: release.tensors[name] for name in release.matching(r"\.engram\.")}
    engram_settings = {key: value for key, value in release.text_config.items() if key.startswith("engram_")}
    release = source_release(zoo, SOURCES.get((form.family, engine), form.family))
    release.tensors |= engram
    release.text_config.update(engram_settings)
    if engram and engine == "vllm":  # it counts the tokenizer's words in another way
        release.text_config["engram_compressed_vocab_size"] = len(WORDS)
    if "vision_config" in release.config:
        release.files["preprocessor_config.json"] = {}
    saved = form.publish(split_experts(release)).save(folder / "form")
    # An engram hashes the tokenizer's words.
    return with_tokenizer(saved, folder / "with-tokenizer") if engram else saved


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_loads_what_we_say_it_does(zoo, engine, tmp_path):
    forms = {name: write_form(zoo, name, engine, tmp_path / name) for name in FORMS if (name, engine) not in UNJUDGED}
    folders = {
        name: path for name, path in forms.items() if moeconv.verify(path, engine=engine, headers_only=True).sound
    }
    print(f"\nFaulty for {engine}: {sorted(forms.keys() - folders.keys())}")
    assert len(forms) - len(folders) <= 2
    for name in forms:
        if (name, engine) in UNKNOWN:
            report = moeconv.verify(folders.pop(name), engine=engine, headers_only=True)
            assert "engine-unknown" in [finding.code for finding in report.findings]
    for name, fmt, asked in CONVERSIONS:
        if asked in (None, engine):
            output = tmp_path / name / f"{fmt}-{asked}"
            report = moeconv.quantize(forms[name], output, format=fmt, engine=asked, rounding="absmax")
            if engine in report.serve:
                folders[f"{name} to {fmt} for {asked or 'both'}"] = output
    found = dict(zip(folders, verdicts(engine, list(folders.values())), strict=True))
    assert {name: verdict for name, verdict in found.items() if verdict != "ok"} == {}

"""The published forms, and what `quantize` makes of them, through vLLM's and SGLang's own loaders."""

import pytest

import moeconv
from tests.engines.loaders.engine_load import verdicts
from tests.engines.loaders.sources import write_source
from tests.support.checkpoints import load, read_json
from tests.support.published import FORMS
from tests.support.releases import split_experts
from tests.support.text import with_tokenizer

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


def write_form(zoo, name, engine, folder):
    """The form, made from the model that has everything which the engines need to build it."""
    form = FORMS[name]
    release = form.model(zoo)
    if release.matching("engram"):  # that model lacks it, and vLLM hashes the tokenizer's words for it
        release.text_config.update(compress_ratios=[0, 0, 1, 1], engram_compressed_vocab_size=64)
        release.drop(r"compressor\.wgate")
        return with_tokenizer(form.publish(release).save(folder / "plain"), folder / "form")
    family = "step5-one-key-head" if (form.family, engine) == ("step5", "sglang") else form.family
    source = write_source(zoo, family, folder / "plain")
    release.config, release.tensors = read_json(source, release.config_file), load(source)
    release.files |= {file.name: {} for file in source.glob("preprocessor_config.json")}
    return form.publish(split_experts(release)).save(folder / "form")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engine_loads_what_we_say_it_does(zoo, engine, tmp_path):
    forms = {name: write_form(zoo, name, engine, tmp_path / name) for name in FORMS}
    folders = {
        name: path for name, path in forms.items() if moeconv.verify(path, engine=engine, headers_only=True).sound
    }
    print(f"\nFaulty for {engine}: {sorted(forms.keys() - folders.keys())}")
    assert len(forms) - len(folders) <= 2
    for name, fmt, asked in CONVERSIONS:
        if asked in (None, engine):
            output = tmp_path / name / f"{fmt}-{asked}"
            report = moeconv.quantize(forms[name], output, format=fmt, engine=asked, rounding="absmax")
            if engine in report.serve:
                folders[f"{name} to {fmt} for {asked or 'both'}"] = output
    found = dict(zip(folders, verdicts(engine, list(folders.values())), strict=True))
    assert {name: verdict for name, verdict in found.items() if verdict != "ok"} == {}

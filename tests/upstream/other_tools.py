"""Real outputs of llm-compressor, ModelOpt and AutoRound, made on the CPU from the zoo's tiny models.

    python -m tests.upstream.other_tools ZOO FOLDER [NAME ...]

writes each to FOLDER/<name>, and its source to FOLDER/sources/<model_type>.
"""

import copy
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tests.support.text import babble, with_tokenizer

# What these tools' own examples leave alone: routers, gates of one output, towers and the head.
_LEFT_ALONE = [r"re:.*mlp\.gate$", r"re:.*moe\.gate$", "re:.*shared_expert_gate$", "re:.*visual.*", "re:.*lm_head"]
_NO_LINEARS = ["re:.*embed_tokens", "re:.*norm", "re:.*conv1d"]
_LINEAR_ATTENTION = ["re:.*linear_attn.*"]
_SMALL_GATES = ["re:.*in_proj_(a|b|ba)$"]
# llm-compressor does not know that the engines fuse in_proj_qkv with in_proj_z.
_OWN_SCALE_FOR_Z = ("global-scales-differ",)
_SAMPLES = 4
_LENGTH = 32


@dataclass(frozen=True)
class Output:
    package: str
    model_type: str
    write: Callable[[Path, Path], None]  # from the source's folder to the output's
    faults: tuple[str, ...] = ()  # The tool really writes these.


def _load(source):
    import transformers

    from moeconv.models.families.introspection.building import model_class

    model_type = json.loads((source / "config.json").read_text())["model_type"]
    model = model_class(model_type).from_pretrained(source, dtype=torch.bfloat16, experts_implementation="eager")
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(source)


def _token_ids():
    return torch.randint(8, 64, (_SAMPLES, _LENGTH), generator=torch.Generator().manual_seed(0))


def model_free(source, folder, scheme, ignore=()):
    import llmcompressor

    skipped = [*_LEFT_ALONE, *_NO_LINEARS, *ignore]
    llmcompressor.model_free_ptq(source, folder, scheme=scheme, ignore=skipped, device="cpu")


def oneshot(source, folder, ignore=(), groups=None, before=(), **settings):
    """`groups` gives the targets of each scheme, for a mixed checkpoint. The modifiers of `before` run first."""
    import datasets
    import llmcompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    if groups:
        settings["config_groups"] = {name: preset_name_to_scheme(name, targets) for name, targets in groups.items()}
    model, tokenizer = _load(source)
    text = datasets.Dataset.from_dict({"text": [babble(2 * _LENGTH, seed) for seed in range(_SAMPLES)]})
    tokenizer.pad_token = tokenizer.eos_token
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=text,
        recipe=[*before, QuantizationModifier(ignore=[*_LEFT_ALONE, *ignore], **settings)],
        max_seq_length=_LENGTH,
        num_calibration_samples=_SAMPLES,
        pipeline="basic",
    )
    model.save_pretrained(folder, save_compressed=True)
    _copy_side_files(source, folder)


def modelopt(source, folder, preset, cache=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    if cache:
        config["quant_cfg"] += getattr(mtq, cache)["quant_cfg"]
    model, _ = _load(source)
    export_hf_checkpoint(mtq.quantize(model, config, lambda model: model(_token_ids())), export_dir=folder)
    _copy_side_files(source, folder)


def auto_round(source, folder, scheme, dialect="llm_compressor"):
    from auto_round import AutoRound

    model, tokenizer = _load(source)
    samples = [row[None] for row in _token_ids()]
    sizes = {"nsamples": _SAMPLES, "seqlen": _LENGTH, "batch_size": _SAMPLES}
    job = AutoRound(model, tokenizer, scheme=scheme, iters=0, dataset=samples, device_map="cpu", **sizes)
    work = folder.with_name(f"{folder.name}.work")
    job.quantize_and_save(str(work), format=dialect)
    shutil.move(next(work.rglob("config.json")).parent, folder)
    shutil.rmtree(work, ignore_errors=True)
    _copy_side_files(source, folder)


def _copy_side_files(source, folder):
    """The tools' examples save the tokenizer and the processor themselves."""
    for file in source.iterdir():
        if file.suffix != ".safetensors" and not (folder / file.name).exists():
            shutil.copy(file, folder)


def _outputs():
    outputs = {}

    def add(package, model_type, label, write, faults=(), **options):
        name = f"{write.__name__}-{model_type}-{label}".lower()
        outputs[name] = Output(package, model_type, partial(write, **options), faults)

    compressor = partial(add, "llmcompressor")
    for scheme in ("FP8_BLOCK", "FP8_DYNAMIC", "MXFP8", "NVFP4A16", "MXFP4A16"):
        compressor("qwen3_moe", scheme, model_free, scheme=scheme)
    for scheme in ("FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16"):
        compressor("qwen3_5_moe", scheme, model_free, scheme=scheme, ignore=_LINEAR_ATTENTION)
    compressor("qwen3_5_moe", "FP8_BLOCK-all", model_free, scheme="FP8_BLOCK", ignore=_SMALL_GATES)
    compressor("qwen3_5_moe", "NVFP4A16-all", model_free, _OWN_SCALE_FOR_Z, scheme="NVFP4A16", ignore=_SMALL_GATES)
    for model_type in ("deepseek_v3", "mixtral", "glm4_moe"):
        compressor(model_type, "NVFP4A16", model_free, scheme="NVFP4A16")
    for scheme in ("NVFP4", "FP8"):
        compressor("qwen3_moe", scheme, oneshot, scheme=scheme, targets="Linear")
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    compressor("qwen3_moe", "FP8-cache", oneshot, scheme="FP8_DYNAMIC", targets="Linear", kv_cache_scheme=cache)
    mixed = {"FP8_BLOCK": [r"re:.*self_attn\..*_proj$"], "NVFP4": [r"re:.*mlp\.experts.*_proj$"]}
    compressor("qwen3_moe", "mixed", oneshot, groups=mixed)
    compressor("qwen3_5_moe", "NVFP4", oneshot, scheme="NVFP4", targets="Linear", ignore=_LINEAR_ATTENTION)
    compressor(
        "qwen3_5_moe", "NVFP4-all", oneshot, _OWN_SCALE_FOR_Z, scheme="NVFP4", targets="Linear", ignore=_SMALL_GATES
    )
    compressor("deepseek_v3", "NVFP4", oneshot, scheme="NVFP4", targets="Linear")

    nvidia = partial(add, "modelopt")
    for model_type in ("qwen3_moe", "qwen3_5_moe", "deepseek_v3", "glm4_moe"):
        nvidia(model_type, "NVFP4", modelopt, preset="NVFP4_DEFAULT_CFG")
    for model_type in ("qwen3_moe", "qwen3_5_moe"):
        nvidia(model_type, "FP8-cache", modelopt, preset="FP8_DEFAULT_CFG", cache="FP8_KV_CFG")
    nvidia("qwen3_moe", "MXFP8", modelopt, preset="MXFP8_DEFAULT_CFG")
    for model_type in ("nemotron_h", "glm_moe_dsa"):
        nvidia(model_type, "NVFP4-experts", modelopt, preset="NVFP4_EXPERTS_ONLY_CFG")

    intel = partial(add, "auto_round")
    for scheme in ("NVFP4", "MXFP4", "MXFP8"):
        intel("qwen3_moe", scheme, auto_round, scheme=scheme)
    # It leaves the router out of the skip list, and vLLM quantizes this family's.
    intel("qwen3_moe", "FP8_BLOCK", auto_round, ("not-skipped",), scheme="FP8_BLOCK", dialect="fp8")
    for model_type in ("glm4_moe", "deepseek_v3"):
        intel(model_type, "MXFP8", auto_round, scheme="MXFP8")
    return outputs


OUTPUTS = _outputs()


def make(name, model, root):
    """Writes one output from the zoo's folder `model`, unless it is there. Returns its source's folder and its own."""
    output = OUTPUTS[name]
    source = root / "sources" / output.model_type
    if not source.exists():
        with_tokenizer(model, source)
    if not (root / name / "config.json").exists():
        output.write(source, root / name)
    return source, root / name


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for name in sys.argv[3:] or OUTPUTS:
        make(name, Path(sys.argv[1]) / OUTPUTS[name].model_type, Path(sys.argv[2]))

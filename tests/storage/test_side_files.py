"""Which files travel with the weights."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moeconv
from moeconv import MoeconvError
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate
from moeconv.storage.side_files import side_files
from tests.support.checkpoints import read_json

MODEL_CODE = """
from .layers.attention import Attention
from . import (
    rope,  # and not train
    token_dispatcher as dispatch,
)
SPEAKERS = torch.load(f"{folder}/speakers.pt")
FILTERS = os.path.join(folder, "assets", 'mel.npz')
"""
CARD = """![a](figures/a%20b.png "title") <img src="./figures/logo.SVG?raw=true"> ![c][c] [log](slurm-123.out)\r
[c]: c.jpg\r
"""


def stubs(names):
    return dict.fromkeys(names.split(), "{}")


NEEDED = {
    **stubs(
        """tokenizer.json tokenizer.model tokenizer.model.v7 tekken.json qwen.tiktoken tiktoken.model spiece.model
        vocab.json merges.txt added_tokens.json special_tokens_map.json chat_template.jinja chat_template.json
        additional_chat_templates/tools.jinja generation_config.json video_preprocessor_config.json
        modeling_x.py qwen3coder_tool_parser.py encoding/encoding_v4.py layers/__init__.py rope.py token_dispatcher.py
        shared.py fast.py image.py LICENSE License.md LICENSE-MODEL Notice.txt USAGE_POLICY LICENSES/MIT.txt
        figures/logo.SVG c.jpg spk_dict.pt speakers.pt assets/mel.npz stats.npy moeconv-rescaling.json
        audio_tokenizer/model.safetensors audio_tokenizer/codec.py mimi/pytorch_model.bin"""
    ),
    "figures/a b.png": "",
    "README.md": CARD,
    "net.py": "\ufeff" + MODEL_CODE.lstrip().replace("\n", "\r\n"),
    "layers/attention.py": "from ..shared import x",
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": [None, "fast.Tokenizer"]}}),
    "preprocessor_config.json": json.dumps({"auto_map": {"AutoImageProcessor": "image.P"}, "mean": "./stats.npy"}),
    "audio_tokenizer/config.json": json.dumps({"model_type": "codec", "auto_map": {"AutoModel": "codec.Codec"}}),
    "mimi/config.json": json.dumps({"model_type": "mimi"}),
}
PRIVATE = {
    **stubs(
        """hf_token.txt id_rsa credentials.json trainer_state.json ds_config.json slurm-123.out train.py notes.md
        optimizer.pt pytorch_model.bin params.json license.key wandb/config.yaml data/train.jsonl figures/unused.png
        original/model.safetensors gguf/model-Q4_K_M.gguf checkpoint-500/tokenizer.json checkpoint-500/a.jinja
        earlier/chat_template.jinja earlier/model.safetensors teacher/model.safetensors lora/adapter_config.json
        audio_tokenizer/optimizer.pt audio_tokenizer/train.log new_tokenizer/model.safetensors"""
    ),
    "teacher/config.json": json.dumps({"model_type": "llama"}),
    "earlier/config.json": json.dumps({"model_type": "qwen3_moe"}),
    "new_tokenizer/config.json": json.dumps({"model_type": "qwen3_moe"}),
}


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(read_json(folder) | settings))


def side_files_of(model, include=()):
    return side_files(open_checkpoint(locate(model)), include)


@pytest.fixture
def source(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "source")


@pytest.fixture
def working(source):
    write(source, NEEDED | PRIVATE)
    configure(source, auto_map={"AutoModel": "net.Net"}, codec="mimi", base="earlier", _name_or_path="teacher")
    return source


def test_a_working_folder_gives_only_the_model_and_names_the_rest(working):
    result = side_files_of(working)
    assert result.copied == sorted(NEEDED)
    [notice] = result.notices
    assert "checkpoint-500/, data/, earlier/, gguf/" in notice and "audio_tokenizer/optimizer.pt" in notice
    assert "--include" in notice and "train.jsonl" not in notice


def test_an_output_keeps_all_that_was_copied(working, tmp_path):
    (working / "moeconv-rescaling.json").unlink()
    moeconv.quantize(working, tmp_path / "out", format="mxfp8", device="cpu")
    again = side_files_of(tmp_path / "out")
    assert again.copied == side_files_of(working).copied and not again.notices
    assert all((tmp_path / "out" / name).read_bytes() == NEEDED[name].encode() for name in again.copied)


def test_any_mix_of_files_is_chosen_again_from_its_copy(working, qwen, tmp_path_factory):
    @given(st.sets(st.sampled_from(sorted(NEEDED | PRIVATE)), max_size=30))
    def check(absent):
        present = {name: text for name, text in (NEEDED | PRIVATE).items() if name not in absent}
        first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
        for folder in (first, second):
            for name in (path.name for path in qwen.iterdir()):
                (folder / name).hardlink_to(working / name)
        write(first, present)
        copied = side_files_of(first).copied
        write(second, {name: present[name] for name in copied})
        assert side_files_of(second).copied == copied

    check()


def test_planning_a_hub_model_downloads_no_weights(hub, working):
    paths = [path for path in working.rglob("*") if path.is_file()]
    hub.commit("owner/tiny", {str(path.relative_to(working)): path.read_bytes() for path in paths})
    assert side_files_of("owner/tiny") == side_files_of(working)
    assert not [name for name in hub.sent if name.endswith((".pt", ".bin", ".npz", "/model.safetensors"))]


def test_untrusted_text_pulls_in_no_secret_and_nothing_outside(source, tmp_path):
    secrets = {
        **dict.fromkeys(["hf_token.txt", "id_rsa", "credentials.json", "secrets.py", "secrets/a.png", ".env"], ""),
        **dict.fromkeys(["slurm-1.out", "data/train.jsonl", "trainer_state.json", "wandb/config.yaml"], ""),
        "notes.txt": "hf_" + "a" * 34,
        "deploy.txt": "-----BEGIN OPENSSH PRIVATE KEY-----",
        "../outside.txt": "",
        "../outside.png": "",
        "../outside.py": "",
    }
    names = [*secrets, str(tmp_path / "outside.txt"), "harmless.txt"]
    code = f"from .secrets import key\nfrom ..outside import key\nFILES = {names}"
    card = " ".join(f"![]({name})" for name in names)
    write(source, secrets | {"modeling_x.py": code, "README.md": card, "harmless.txt": ""})
    configure(source, files=names, auto_map={"AutoModel": "../outside.Net", "AutoConfig": "secrets.Config"})
    assert side_files_of(source).copied == ["README.md", "harmless.txt", "modeling_x.py"]


@pytest.mark.parametrize(
    ("include", "added"),
    [
        ("train.py", ["train.py"]),
        (["data", "./*.out"], ["data/train.jsonl", "slurm-123.out"]),
        (("wandb/", "**/notes.md"), ["notes.md", "wandb/config.yaml"]),
        ("hf_token.txt", ["hf_token.txt"]),
    ],
)
def test_include_adds_files(working, include, added):
    assert side_files_of(working, include).copied == sorted([*NEEDED, *added])


@pytest.mark.parametrize(
    ("include", "added", "notice"),
    [
        ("*.nothing", [], "*.nothing matches no file"),
        ("params.json", [], "params.json, which would contradict"),
        ("pytorch_*", [], "pytorch_model.bin, which would contradict"),
        ("config.json", [], "config.json, which would contradict"),
        ("model-*", [], "which would contradict"),
        ("*.txt", [], "exact path: hf_token.txt"),
        ("original", ["original/model.safetensors"], "neither converted nor checked"),
    ],
)
def test_include_says_what_it_does_not_do(working, include, added, notice):
    result = side_files_of(working, include)
    assert result.copied == sorted([*NEEDED, *added]) and notice in result.notices[-1]


def test_linked_folders_are_followed_inside_and_named_otherwise(source, tmp_path):
    write(source, {"store/v1/model.safetensors": "", "a/x": "", "b/x": "", "../far/tokenizer.json": ""})
    links = {"audio_tokenizer": "store/v1", "speech_tokenizer": "../far", "self": ".", "a/b": "../b", "b/a": "../a"}
    for name, target in (links | {"vocab.json": "gone", "circle": "circle"}).items():
        (source / name).symlink_to(target)
    result = side_files_of(source, "speech_tokenizer")
    assert result.copied == ["audio_tokenizer/model.safetensors"]
    assert "a/b/a/, b/a/b/, self/, speech_tokenizer/, circle, vocab.json." in result.notices[0]


def test_a_source_of_links_gives_only_files_of_the_same_name(working, tmp_path):
    links = tmp_path / "links"
    shutil.copytree(working, links, copy_function=lambda target, link: (tmp_path / link).symlink_to(target))
    assert side_files_of(links) == side_files_of(working)
    write(tmp_path, {"elsewhere/merges.txt": ""})
    planted = {"tokenizer.json": working / "notes.md", "merges.txt": tmp_path / "elsewhere/merges.txt"}
    for name, target in planted.items():
        (links / name).unlink()
        (links / name).symlink_to(target)
    result = side_files_of(links, list(planted))
    assert result.copied == sorted(NEEDED.keys() - planted) and "merges.txt, tokenizer.json" in result.notices[0]


def test_a_link_to_a_secret_inside_the_folder_is_not_followed(source):
    targets = {"vocab.json": ".env", "LICENSE": "id_rsa", "merges.txt": "v2.txt", "a.jinja": ".git/annex/objects/a"}
    write(source, dict.fromkeys(targets.values(), ""))
    for name, target in targets.items():
        (source / name).symlink_to(target)
    assert side_files_of(source).copied == ["a.jinja", "merges.txt"]


def test_a_sub_model_that_was_not_pulled_is_refused(source):
    write(source, {"audio_tokenizer/model.safetensors": "version https://git-lfs.github.com/spec/v1"})
    with pytest.raises(MoeconvError, match="git lfs pull"):
        side_files_of(source)


def test_an_odd_name_stays_on_one_line(source):
    write(source, {"a\nb\x1b": ""})
    assert side_files_of(source).notices[0].isprintable()


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_a_source_with_an_adapter_is_refused(source, converted, name, texts, tmp_path):
    write(source, {name: "{}"})
    write(tmp_path / "alone", {name: "{}"})
    output = tmp_path / "out"
    for folder in (source, tmp_path / "alone"):
        for command, model, options in [
            (moeconv.quantize, folder, {"output": output, "format": "mxfp8"}),
            (moeconv.convert, folder, {"output": output, "dialect": "modelopt"}),
            (moeconv.dequantize, folder, {"output": output}),
            (moeconv.pack, folder, {"output": output, "kernel": "trtllm", "arch": "sm100"}),
            (moeconv.verify, folder, {}),
            (moeconv.verify, converted("mxfp8"), {"source": folder}),
            (moeconv.evaluate, converted("mxfp8"), {"source": folder, "text": texts[0]}),
        ]:
            with pytest.raises(MoeconvError, match=f"{name}.*merge_and_unload"):
                command(model, **options)
    assert not output.exists()


def test_an_adapter_on_the_hub_is_refused(hub):
    hub.commit("owner/lora", {"adapter_config.json": b"{}", "adapter_model.safetensors": b""})
    with pytest.raises(MoeconvError, match="merge_and_unload"):
        moeconv.inspect("owner/lora")

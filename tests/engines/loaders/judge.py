"""The engine-independent half of a worker: watch one load and give a verdict.

A worker module supplies five functions:
    build(folder, flags)    the engine's model for that config and those flags, with empty parameters
    load(model, watch)      run the engine's loader, its (name, tensor) stream wrapped in watch()
    optional(module, name)  whether the engine is correct with that parameter left unwritten
    remark(model)           a verdict other than a plain `ok` for a load that went well, or None
    sizes(experts)          (real, allocated) for the hidden size, then for the intermediate size
"""

import gc
import json
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

# Verdicts get the real stdout; whatever the engines print goes to stderr.
VERDICTS = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

import posing
import torch
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

MARKER = 0xA5
EXPERT_PARAMETER = re.compile(r"(^|\.)w(13|2)_\w+$")
KV_CACHE_SCALE = re.compile(r"(q|k|v|prob)_(scale|zero_point)")
# SGLang allocates a last norm for MiniMax-M3's tower, and a scale for ZAYA's first router. It applies neither.
NEVER_USED = re.compile(r"vision_model\.post_layernorm\.|layers\.1\.zaya_block\.router\.router_states_scale")
# vLLM pads this matrix of Kimi-K3 with rows whose outputs it drops, and leaves their scales unwritten.
PADDED = re.compile(r"\.in_proj_qkvgfab\.weight_scale$")
TOWER = re.compile(r"vision|visual|audio|vit\.")
NEEDS_HARDWARE = re.compile(r"cuda|gpu|kernel|platform|capability|triton|MagicMock|allocate memory", re.I)
FIRST_PART = {
    "qkv_proj": "q_proj",
    "gate_up_proj": "gate_proj",
    "fused_qkv_a_proj": "q_a_proj",
    "fused_qkv_a_proj_with_mqa": "q_a_proj",
}


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def result_dtype(op, args, kwargs):
    return args[0].dtype if op is torch.ops.aten.copy_.default else (kwargs or {}).get("dtype")


class Reads(TorchDispatchMode):
    """Keeps each checkpoint tensor in `unread` until operations have used all its elements."""

    def __init__(self, model):
        super().__init__()
        self.left, self.unread, self.stretched, self.narrowed, self.truncated = {}, {}, [], [], []
        self.experts = {address(p) for n, p in model.named_parameters() if EXPERT_PARAMETER.search(n)}

    def watch(self, stream):
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # they would double the time
            # Each gets storage of its own, so that the address identifies it.
            tensors = [(name, tensor.clone()) for name, tensor in stream]
        for name, tensor in tensors:
            self.left[name] = tensor.numel()
            self.unread[address(tensor)] = name, tensor
            yield name, tensor

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.zero_.default and address(args[0]) in self.experts:
            return args[0]  # zeroing what a too small tensor leaves over would hide the gap
        for value in () if op.is_view else tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and address(value) in self.unread:
                name, _ = self.unread[address(value)]
                if op is torch.ops.aten.copy_.default and args[0].ndim > 1 and value.numel() < args[0].numel():
                    self.stretched.append(name)
                if value.dtype == torch.bfloat16 and result_dtype(op, args, kwargs) == torch.float8_e4m3fn:
                    self.narrowed.append(name)
                if value.dtype == torch.float8_e4m3fn and result_dtype(op, args, kwargs) == torch.int8:
                    self.truncated.append(name)
                self.left[name] -= value.numel()
                if self.left[name] <= 0:
                    del self.unread[address(value)]
        return op(*args, **(kwargs or {}))


def submit_inline(pool, function, /, *args, **kwargs):
    """Replaces thread pools during a load, because Reads sees only its own thread."""
    future = Future()
    future.set_result(function(*args, **kwargs))
    return future


def raw_bytes(parameter):
    """A view with one more axis: the bytes of each element."""
    return parameter.data.unsqueeze(-1).view(torch.uint8)


def still_marked(parameter):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
    marker = int.from_bytes([MARKER] * parameter.element_size(), signed=True)
    return torch.as_tensor(parameter.data.view(integer).numpy() == marker)


def starts_at_one(module, name):
    """Under compressed-tensors the engines compare up's input scale with gate's, unless the slot still holds 1."""
    method = type(getattr(module, "quant_method", None)).__name__
    return name in ("w13_input_scale", "w2_input_scale") and "compressed" in method.lower()


def parameters(model):
    for path, parameter in model.named_parameters():
        owner, _, name = path.rpartition(".")
        yield path, parameter, model.get_submodule(owner), name


def experts_with_gaps(marked, name, hidden, intermediate):
    """Experts with more unwritten rows or columns than the engine's own padding explains."""

    def spare(count, size):
        real, allocated = size
        return count * (allocated - real) // allocated

    rows, columns = (intermediate, hidden) if name.startswith("w13") else (hidden, intermediate)
    grid = marked.reshape(len(marked), marked.shape[1] if marked.ndim > 1 else 1, -1)
    _, height, width = grid.shape
    gaps = grid.all(2).sum(1) > (spare(height, rows) if height > 2 else 0)
    gaps |= grid.all(1).sum(1) > spare(width, columns)
    return gaps.nonzero().flatten().tolist()


def unwritten(model, engine):
    for path, parameter, module, name in parameters(model):
        if not parameter.numel() or KV_CACHE_SCALE.fullmatch(name) or NEVER_USED.search(path):
            continue
        marked = parameter.data == 1 if starts_at_one(module, name) else still_marked(parameter)
        if not marked.numpy().any():
            continue
        if marked.all():
            if not engine.optional(module, name):
                yield path
        elif EXPERT_PARAMETER.search(name):
            if experts := experts_with_gaps(marked, name, *engine.sizes(module)):
                yield f"{path} (expert {listing(experts)})"
        # One byte can equal the marker by chance; a row of them, or a wider element, does not.
        elif (marked.all(-1) if parameter.element_size() == 1 else marked).any() and not PADDED.search(path):
            yield f"{path} (in part)"


def wrongly_quantized(model, dtypes):
    def tail(path):  # the engines change prefixes
        tower = "tower." if TOWER.search(path) else ""
        return tower + path[max(path.find("layers."), 0) :]

    plain = {tail(name) for name, dtype in dtypes.items() if dtype in ("BF16", "F16", "F32")}
    for path, module in model.named_modules():
        method = type(getattr(module, "quant_method", None)).__name__
        parent, dot, leaf = tail(path).rpartition(".")
        stored = {f"{parent}{dot}{part}.weight" for part in (leaf, FIRST_PART.get(leaf, leaf))}
        if "Linear" in method and "Unquantized" not in method and stored & plain:
            yield getattr(module, "prefix", None) or path  # the name that the engine looked up


def may_be_skipped(name, config):
    """Draft (MTP) layers, a tied output head, rotary tables and recorded shapes are not loaded by design."""
    text = {**config, **config.get("text_config", {})}
    layer = re.search(r"model\.layers\.(\d+)\.", name)
    drafts = text.get("num_nextn_predict_layers") or 0
    return (
        re.search(r"(^|\.)mtp\.|rotary_emb\.|\.original_shape$", name)
        or (name.endswith("lm_head.weight") and text.get("tie_word_embeddings"))
        or (layer and drafts and 0 <= int(layer[1]) - text["num_hidden_layers"] < drafts)
    )


def listing(items):
    more = f" and {len(items) - 3} more" if len(items) > 3 else ""
    return ", ".join(map(str, items[:3])) + more


def describe(error):
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def ours(error, folder):
    """Whether the error comes from running without a GPU or without some package."""
    message = str(error).replace(str(folder), "")
    return isinstance(error, (ImportError, MemoryError)) or NEEDS_HARDWARE.search(message)


def config_file(folder):
    """Mistral's own layout has another."""
    return folder / ("config.json" if (folder / "config.json").exists() else "params.json")


def without_quantization(config):
    if not isinstance(config, dict):
        return config
    return {key: without_quantization(value) for key, value in config.items() if not key.startswith("quantization")}


def builds_unquantized(build, source, config):
    with tempfile.TemporaryDirectory() as folder:
        for file in source.iterdir():
            if file.name not in (config_file(source).name, "hf_quant_config.json"):
                Path(folder, file.name).symlink_to(file)
        plain = without_quantization(config)
        Path(folder, config_file(source).name).write_text(json.dumps(plain))
        try:
            build(folder, [])
        except Exception:
            return False
    return True


def judge(folder, flags, engine):
    if not folder.is_dir():
        return "UNJUDGED not a folder"
    try:
        config, dtypes = json.loads(config_file(folder).read_text()), {}
        for shard in folder.glob("*.safetensors"):
            with safe_open(shard, "pt") as file:
                dtypes.update({name: file.get_slice(name).get_dtype() for name in list(file.keys())})
    except Exception as error:
        return f"FAIL unreadable: {describe(error)}"
    if not dtypes:
        return "FAIL no tensors in any .safetensors file"

    try:
        model = engine.build(str(folder), flags)
    except Exception as error:
        if ours(error, folder) or not builds_unquantized(engine.build, folder, config):
            return f"UNJUDGED cannot build the model on CPU: {describe(error)}"
        return f"FAIL quantization config refused: {describe(error)}"
    if wrong := list(wrongly_quantized(model, dtypes)):
        return f"FAIL quantized method on a Linear stored unquantized: {listing(wrong)}"

    for _, parameter, module, name in parameters(model):
        if starts_at_one(module, name):
            parameter.data.fill_(1)
        else:
            raw_bytes(parameter).fill_(MARKER)
    reads = Reads(model)
    try:
        with mock.patch.object(ThreadPoolExecutor, "submit", submit_inline), reads:
            engine.load(model, reads.watch)
    except Exception as error:
        verdict = "UNJUDGED cannot load on CPU" if ours(error, folder) else "FAIL loader raised"
        return f"{verdict}: {describe(error)}"

    adopted = {address(tensor) for tensor in model.state_dict().values()}
    unread = {name for at, (name, _) in reads.unread.items() if at not in adopted}
    unread |= dtypes.keys() - reads.left.keys()
    problems = {
        "never written": list(unwritten(model, engine)),
        "too small, so broadcast": reads.stretched,
        "cast to FP8 without a scale": list(dict.fromkeys(reads.narrowed)),
        "FP8 cast to integers": list(dict.fromkeys(reads.truncated)),
        "not consumed": sorted(name for name in unread if not may_be_skipped(name, config)),
    }
    reasons = [f"{what}: {listing(names)}" for what, names in problems.items() if names]
    return "FAIL " + "; ".join(reasons) if reasons else engine.remark(model) or "ok"


def serve(engine):
    print("ready", file=VERDICTS)
    gc.freeze()
    for line in sys.stdin:
        folder, *flags = json.loads(line)
        try:
            with posing.OnTheCpu():
                verdict = judge(Path(folder), flags, engine)
        except Exception as error:
            verdict = f"UNJUDGED the check itself broke: {describe(error)}"
        print(verdict, file=VERDICTS)
        gc.collect()
    sys.stdout.flush()
    os._exit(0)  # a normal exit is slow, and the engines' extensions complain during it

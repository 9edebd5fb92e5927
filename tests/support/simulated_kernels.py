"""FlashInfer's flat functions in float32, written from their documented index maps and scale conventions.

It shares nothing with moeconv's layouts or calls, and stands in for the kernels where there is no GPU.
"""

from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import torch

from tests.support.checkpoints import decode
from tests.support.weights import quantized

E4M3 = torch.float8_e4m3fn


def ungather(stack, source_of):
    """Undo `out[j] = in[source_of(j)]`."""
    return stack[:, source_of(torch.arange(stack.shape[1])).argsort()]


def unshuffle(stack, gated, tile=32):
    stack = ungather(stack, lambda j: j - j % tile + tile // 8 * (j % 8) + j % tile // 8)
    return ungather(stack, lambda j: j // 2 + j % 2 * (len(j) // 2)) if gated else stack


def unswizzle(scales, rows, columns):
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    at = 512 * (r // 128 * -(-columns // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    return scales.view(torch.uint8).flatten(1)[:, at]


def unblock(stack):
    return stack.transpose(1, 2).flatten(2) if stack.ndim == 4 else stack


def values(codes, scales=None):
    """Decodes `[E, N, K]`. Scales with a row for each of the codes' rows are runs; others are 128x128."""
    parts = [{"w.weight": matrix} for matrix in codes]
    for part, scale in zip(parts, () if scales is None else scales, strict=False):
        part["w.weight_scale"] = scale
    return torch.stack([decode(part, "w") for part in parts]).float()


def rounded(hidden, kind, scale):
    """Between the GEMMs, in units of the static scale."""
    if kind == "fp8":
        return (hidden / scale).clamp(-448, 448).to(E4M3).float()
    if kind == "nvfp4":
        blocks = (hidden / scale).unflatten(-1, (-1, 16))
        step = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448).to(E4M3).float()
        grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return (grid[((blocks / step).abs()[..., None] - grid).abs().argmin(-1)] * blocks.sign() * step).flatten(-2)
    return quantized(hidden[None], "mxfp8").decode()[0] if kind == "mxfp8" else hidden.bfloat16().float()


def activate(first, kind, gate_unit, clamp):
    """`first` is FC1's output, up then gate, in units that `gate_unit` turns into real ones."""
    if kind == 6:
        return (first * gate_unit).relu().square()
    up, gate = first.chunk(2, -1)
    alpha, beta, limit = clamp or (1.0, 0.0, torch.inf)
    gate = gate.clamp(max=limit) * gate_unit
    if kind == 8:
        return up * gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
    return (up.clamp(-limit, limit) + beta) * gate * torch.sigmoid(alpha * gate)


def mix(tokens, ids, weights, expert_output):
    outputs = torch.stack([expert_output(expert, tokens) for expert in range(int(ids.max()) + 1)], 1)
    return (outputs[torch.arange(len(ids))[:, None], ids.long()] * weights[..., None]).sum(1).bfloat16()


def pick(tensor, expert, default):
    return default if tensor is None else tensor[expert] if tensor.ndim else tensor


def cutlass_fused_moe(tokens, ids, weights, output, quant_scales, activation_type, input_sf=None, **given):
    w1, w2 = (given[f"fc{at}_expert_weights"] for at in (1, 2))
    w1, w2 = (each.view(torch.uint8) if each.dtype == torch.int64 else each for each in (w1, w2))
    kind, alpha1, inverse2, alpha2, s1, s2 = "bf16", None, None, None, None, None
    if given.get("use_mxfp8_act_scaling"):
        assert given["swizzled_input_sf"] is False
        kind, (s1, alpha1, s2, alpha2), tokens = "mxfp8", quant_scales, values(tokens[None], input_sf[None])[0]
    elif len(quant_scales or ()) == 6:
        kind, (inverse1, s1, alpha1, inverse2, s2, alpha2) = "nvfp4", quant_scales
        tokens = rounded(tokens.float(), kind, 1 / inverse1)
    elif tokens.dtype == E4M3:
        kind, (alpha1, inverse2, alpha2, _) = "fp8", quant_scales
    elif given.get("use_deepseek_fp8_block_scale"):
        s1, s2 = quant_scales
    if kind in ("mxfp8", "nvfp4"):
        assert s1.dtype == s2.dtype == torch.int32
        run, dtype = (16, E4M3) if kind == "nvfp4" else (32, torch.uint8)
        s1, s2 = (unswizzle(s, w.shape[1], values(w[:1]).shape[2] // run).view(dtype) for s, w in ((s1, w1), (s2, w2)))
    w1, w2 = values(w1, s1), values(w2, s2)

    def expert_output(e, tokens):
        first = tokens.float() @ w1[e].T * pick(alpha1, e, 1) + pick(given["fc1_expert_biases"], e, 0)
        clamp = [given[f"swiglu_{name}"][e] for name in ("alpha", "beta", "limit") if "swiglu_alpha" in given]
        hidden = rounded(activate(first, activation_type, 1, clamp), kind, 1 / pick(inverse2, e, 1))
        return hidden @ w2[e].T * pick(alpha2, e, 1) + pick(given["fc2_expert_biases"], e, 0)

    output.copy_(mix(tokens, ids, weights, expert_output))


def trtllm(function, hidden_states, hidden_states_scale=None, topk_ids=None, routing_logits=None, **given):
    assert given["num_experts"] % 4 == 0 and given["intermediate_size"] % 128 == 0
    if topk_ids is None:
        logits, ids = routing_logits.topk(given["top_k"])
        weights = logits.softmax(-1)
    else:
        ids, weights = topk_ids >> 16, topk_ids.short().view(torch.bfloat16).float()
    deepseek, fp4 = given.get("fp8_quantization_type") == 1, function == "fp4_block_scale"
    kind = "bf16" if function == "bf16" else "fp8" if hidden_states_scale is None else "mxfp8"
    kind = "nvfp4" if hidden_states.dtype == torch.uint8 else kind
    scale_dtype = E4M3 if kind == "nvfp4" else torch.uint8
    if deepseek:
        tokens = hidden_states.float() * hidden_states_scale.T.repeat_interleave(128, 1)
    elif hidden_states_scale is not None:
        assert hidden_states_scale.dtype == (E4M3 if fp4 else torch.uint8) and hidden_states.shape[1] % 128 == 0
        tokens = values(hidden_states[None], hidden_states_scale.view(scale_dtype)[None])[0]
    else:
        tokens = hidden_states.float()

    def gemm(name, gated):
        codes, scales, bias = (given.get(f"{name}_{part}") for part in ("weights", "weights_scale", "bias"))
        assert (codes.ndim == 4) == (given.get("weight_layout") == 2)
        restore = partial(unshuffle, gated=gated and not deepseek, tile=16 if deepseek else 32)
        restore = restore if given.get("use_shuffled_weight", True) else torch.clone
        codes = restore(unblock(codes).view(torch.uint8)).view(codes.dtype)
        if scales is not None and not deepseek:
            scales = restore(unswizzle(scales, *scales.shape[1:])).view(scale_dtype)
        assert bias is None or bias.dtype == torch.float32
        if bias is not None and name == "gemm2":
            assert fp4 or bias.shape[1] == tokens.shape[1], "gemm2_bias must be as wide as the padded hidden states"
            count, rows = codes.shape[:2]
            bias = bias.flatten()[: count * rows].view(count, rows)  # the GEMM has only its address
        return values(codes, scales), None if bias is None else restore(bias)

    (w1, b1), (w2, b2) = gemm("gemm1", given["activation_type"] != 6), gemm("gemm2", False)
    plural = "scale" if fp4 else "scales"
    out1, gate1, out2 = (given.get(f"output{at}_{plural}{end}_scalar") for at, end in ((1, ""), (1, "_gate"), (2, "")))
    assert w2.shape[1] == -(-given.get("valid_hidden_size", tokens.shape[1]) // 128) * 128 or function == "bf16"

    def expert_output(e, tokens):
        clamp = [
            given[f"gemm1_{name}"][e]
            for name in ("alpha", "beta", "clamp_limit")
            if given.get("gemm1_alpha") is not None
        ]
        hidden = activate(tokens @ w1[e].T + pick(b1, e, 0), given["activation_type"], pick(gate1, e, 1), clamp)
        return (rounded(hidden * pick(out1, e, 1), kind, 1) @ w2[e].T + pick(b2, e, 0)) * pick(out2, e, 1)

    return [mix(tokens, ids, weights, expert_output)[:, : given.get("valid_hidden_size")]]


class FusedMoe(SimpleNamespace):
    @property
    def MoELayer(self):
        raise RuntimeError("cuTile requires cuda-tile, which is not simulated")


def simulated_flashinfer():
    names = ("bf16", "fp8_per_tensor_scale", "fp8_block_scale", "fp4_block_scale")
    functions = {f"trtllm_{name}{routed}_moe": partial(trtllm, name) for name in names for routed in ("", "_routed")}
    activations = IntEnum("ActivationType", {"Swiglu": 3, "Relu2": 6, "GegluTanh": 8})
    return SimpleNamespace(
        fused_moe=FusedMoe(cutlass_fused_moe=cutlass_fused_moe, ActivationType=activations, **functions)
    )

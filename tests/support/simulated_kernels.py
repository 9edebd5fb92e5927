"""FlashInfer's flat functions in float32, written from their documented index maps and scale conventions.

They share nothing with moeconv's layouts or calls, and stand in for the kernels where there is no GPU.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import torch

from tests.support.checkpoints import decode
from tests.support.weights import quantized

E4M3 = torch.float8_e4m3fn
E2M1_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
DEEPSEEK_FP8 = 1  # Fp8QuantizationType
BLOCK_MAJOR = 2  # WeightLayout
TRTLLM_STEMS = (
    "bf16",
    "fp8_per_tensor_scale",
    "fp8_per_channel_scale",
    "fp8_block_scale",
    "fp4_block_scale",
    "mxint4_block_scale",
)


class ActivationType(IntEnum):
    Swiglu = 3
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Situ = 10


def round_up(size, multiple):
    return size + -size % multiple


def ungather(stack, source_of):
    """Undo `out[j] = in[source_of(j)]`, where j counts rows."""
    return stack[:, source_of(torch.arange(stack.shape[1])).argsort()]


def unshuffle(stack, gated, tile=32):
    stack = ungather(stack, lambda j: j - j % tile + tile // 8 * (j % 8) + j % tile // 8)
    if gated:
        stack = ungather(stack, lambda j: j // 2 + j % 2 * (len(j) // 2))
    return stack


def unswizzle(scales, rows, columns):
    row = torch.arange(rows)[:, None]
    column = torch.arange(columns)
    tile = row // 128 * (round_up(columns, 4) // 4) + column // 4
    offsets = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
    if scales.dtype != torch.bfloat16:
        scales = scales.view(torch.uint8)
    return scales.flatten(1)[:, offsets]


def unblock(stack):
    if stack.ndim == 4:
        return stack.transpose(1, 2).flatten(2)
    return stack


def ungather_int4(stack):
    """Undo the order of 16-bit pieces that Hopper's mixed GEMM reads."""
    pieces = stack.view(torch.int16)
    row = torch.arange(pieces.shape[1])[:, None]
    piece = torch.arange(pieces.shape[2])
    stored_row = row - row % 16 + row % 8 + 8 * (piece % 8 // 4)
    stored_piece = piece - piece % 8 + 2 * (piece % 4) + row % 16 // 8
    return pieces[:, stored_row, stored_piece].view(torch.uint8)


def unfold_int4(scales, rows, columns):
    row = torch.arange(rows)[:, None]
    tile = row // 64 * columns + torch.arange(columns)
    return scales.flatten(1)[:, 64 * tile + 8 * (row % 8) + row % 64 // 8]


def decoded_int4(codes, scales):
    """Each byte holds two codes in two's complement, the even column in its low half."""
    assert codes.dtype == torch.uint8 and scales.dtype == torch.bfloat16
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).float()
    values = nibbles - 16 * (nibbles >= 8)
    return values * scales.float().repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def decoded(codes, scales=None):
    """Decode `[E, N, K]`. Scales with a row for each row of codes cover runs, and others cover 128x128 blocks."""
    matrices = []
    for index, matrix in enumerate(codes):
        parts = {"w.weight": matrix}
        if scales is not None:
            parts["w.weight_scale"] = scales[index]
        matrices.append(decode(parts, "w"))
    return torch.stack(matrices).float()


def rounded(values, input_type, scale):
    """Round a GEMM's input. The result is in units of the static scale."""
    if input_type == "fp8":
        return (values / scale).clamp(-448, 448).to(E4M3).float()
    if input_type == "fp8-token":
        step = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return rounded(values, "fp8", step) * step
    if input_type == "nvfp4":
        blocks = (values / scale).unflatten(-1, (-1, 16))
        step = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448).to(E4M3).float()
        nearest = ((blocks / step).abs()[..., None] - E2M1_GRID).abs().argmin(-1)
        return (E2M1_GRID[nearest] * blocks.sign() * step).flatten(-2)
    if input_type == "mxfp8":
        return quantized(values[None], "mxfp8").decode()[0]
    return values.bfloat16().float()


def activate(fc1_output, activation_type, gate_unit, clamp):
    """FC1's output holds up and then gate, in units that `gate_unit` turns into real ones."""
    if activation_type == ActivationType.Relu2:
        return (fc1_output * gate_unit).relu().square()
    up, gate = fc1_output.chunk(2, -1)
    alpha, beta, limit = clamp or (1.0, 0.0, torch.inf)
    gate = gate.clamp(max=limit) * gate_unit
    if activation_type == ActivationType.GegluTanh:
        return up * gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
    return (up.clamp(-limit, limit) + beta) * gate * torch.sigmoid(alpha * gate)


def mix(ids, weights, expert_output):
    """Sum each token's experts. `expert_output(expert)` gives that expert's output for all tokens."""
    outputs = torch.stack([expert_output(expert) for expert in range(int(ids.max()) + 1)], 1)
    routed = outputs[torch.arange(len(ids))[:, None], ids.long()]
    return (routed * weights[..., None]).sum(1).bfloat16()


def of_expert(tensor, expert, default):
    if tensor is None:
        return default
    if tensor.ndim == 0:
        return tensor
    return tensor[expert]


def clamp_of(expert, arguments, names):
    if arguments.get(names[0]) is None:
        return None
    return [arguments[name][expert] for name in names]


@dataclass
class CutlassScales:
    """What `quant_scales` holds."""

    input_type: str = "bf16"
    fc1_inverse_input: torch.Tensor | None = None
    fc1_blocks: torch.Tensor | None = None
    fc1_output: torch.Tensor | None = None
    fc2_inverse_input: torch.Tensor | None = None
    fc2_blocks: torch.Tensor | None = None
    fc2_output: torch.Tensor | None = None


def read_quant_scales(scales, tokens, arguments):
    if arguments.get("use_mxfp8_act_scaling"):
        fc1_blocks, fc1_output, fc2_blocks, fc2_output = scales
        return CutlassScales(
            "mxfp8", fc1_blocks=fc1_blocks, fc1_output=fc1_output, fc2_blocks=fc2_blocks, fc2_output=fc2_output
        )
    if scales is not None and len(scales) == 6:
        return CutlassScales("nvfp4", *scales)
    if tokens.dtype == E4M3:
        fc1_output, fc2_inverse_input, fc2_output, _ = scales
        return CutlassScales("fp8", fc1_output=fc1_output, fc2_inverse_input=fc2_inverse_input, fc2_output=fc2_output)
    if arguments.get("use_deepseek_fp8_block_scale"):
        fc1_blocks, fc2_blocks = scales
        return CutlassScales(fc1_blocks=fc1_blocks, fc2_blocks=fc2_blocks)
    return CutlassScales()


def cutlass_weights(codes, block_scales, input_type):
    if codes.dtype == torch.int64:
        codes = codes.view(torch.uint8)
    if input_type in ("mxfp8", "nvfp4"):
        assert block_scales.dtype == torch.int32
        block_width = 16 if input_type == "nvfp4" else 32
        dtype = E4M3 if input_type == "nvfp4" else torch.uint8
        _, rows, columns = decoded(codes[:1]).shape
        block_scales = unswizzle(block_scales, rows, columns // block_width).view(dtype)
    return decoded(codes, block_scales)


def cutlass_activate(fc1_output, activation_type, expert, arguments):
    up, gate = fc1_output.chunk(2, -1)
    if activation_type == ActivationType.SwigluStep:
        limit = of_expert(arguments.get("swiglu_limit"), expert, 7)
        return (gate * gate.sigmoid()).clamp(max=limit) * up.clamp(-limit, limit)
    if activation_type == ActivationType.Situ:
        gate_scale = of_expert(arguments.get("situ_beta"), expert, 4)
        up_scale = of_expert(arguments.get("situ_linear_beta"), expert, 25)
        return (gate / gate_scale).tanh() * gate.sigmoid() * (up / up_scale).tanh() * gate_scale * up_scale
    clamp = clamp_of(expert, arguments, ("swiglu_alpha", "swiglu_beta", "swiglu_limit"))
    return activate(fc1_output, activation_type, 1, clamp)


class Int4Gemm:
    """One GEMM of Hopper's W4A8 kernel. It takes BF16, and rounds that to FP8 itself."""

    def __init__(self, codes, biases, group_scales, input_factors, zero_points, output_factors):
        count, rows, stored_columns = codes.shape
        assert rows % 64 == stored_columns % 64 == zero_points.numel() == 0
        assert input_factors.dtype == torch.bfloat16 and input_factors.shape == (2 * stored_columns,)
        assert output_factors.dtype == torch.float32 and output_factors.shape == (count,)
        assert input_factors.is_contiguous() and output_factors.is_contiguous()
        self.weights = decoded_int4(ungather_int4(codes), unfold_int4(group_scales, rows, stored_columns // 64))
        self.biases = biases
        self.input_factors = input_factors
        self.output_factors = output_factors

    def __call__(self, inputs, expert):
        inputs = rounded((inputs * self.input_factors).float(), "fp8", 1)
        output = (inputs @ self.weights[expert].T * self.output_factors[expert]).bfloat16()
        return output.float() + of_expert(self.biases, expert, 0)


def cutlass_w4a8(tokens, ids, weights, quant_scales, activation_type, arguments):
    assert tokens.dtype == torch.bfloat16 and arguments["use_w4_group_scaling"]
    fc1 = Int4Gemm(arguments["fc1_expert_weights"], arguments["fc1_expert_biases"], *quant_scales[0::2])
    fc2 = Int4Gemm(arguments["fc2_expert_weights"], arguments["fc2_expert_biases"], *quant_scales[1::2])

    def expert_output(expert):
        return fc2(cutlass_activate(fc1(tokens, expert), activation_type, expert, arguments).bfloat16(), expert)

    return mix(ids, weights, expert_output)


def cutlass_fused_moe(tokens, ids, weights, output, quant_scales, activation_type, input_sf=None, **arguments):
    if arguments.get("use_packed_weights"):
        output.copy_(cutlass_w4a8(tokens, ids, weights, quant_scales, activation_type, arguments))
        return
    scales = read_quant_scales(quant_scales, tokens, arguments)
    if scales.input_type == "mxfp8":
        assert arguments["swizzled_input_sf"] is False
        tokens = decoded(tokens[None], input_sf[None])[0]
    elif scales.input_type == "nvfp4":
        tokens = rounded(tokens.float(), "nvfp4", 1 / scales.fc1_inverse_input)
    fc1 = cutlass_weights(arguments["fc1_expert_weights"], scales.fc1_blocks, scales.input_type)
    fc2 = cutlass_weights(arguments["fc2_expert_weights"], scales.fc2_blocks, scales.input_type)

    def expert_output(expert):
        fc1_output = tokens.float() @ fc1[expert].T * of_expert(scales.fc1_output, expert, 1)
        fc1_output += of_expert(arguments["fc1_expert_biases"], expert, 0)
        hidden = cutlass_activate(fc1_output, activation_type, expert, arguments)
        hidden = rounded(hidden, scales.input_type, 1 / of_expert(scales.fc2_inverse_input, expert, 1))
        fc2_output = hidden @ fc2[expert].T * of_expert(scales.fc2_output, expert, 1)
        return fc2_output + of_expert(arguments["fc2_expert_biases"], expert, 0)

    output.copy_(mix(ids, weights, expert_output))


class TrtllmCall:
    """One call of a TRT-LLM-gen function, whose name has this stem."""

    def __init__(self, stem, arguments):
        self.stem = stem
        self.arguments = arguments
        self.is_fp4 = stem == "fp4_block_scale"
        self.is_deepseek = arguments.get("fp8_quantization_type") == DEEPSEEK_FP8
        self.is_int4 = stem == "mxint4_block_scale"
        if stem == "bf16" or self.is_int4:
            self.input_type = "bf16"
        elif stem == "fp8_per_channel_scale":
            self.input_type = "fp8-token"
        elif arguments["hidden_states"].dtype == torch.uint8:
            self.input_type = "nvfp4"
        elif arguments.get("hidden_states_scale") is None:
            self.input_type = "fp8"
        else:
            self.input_type = "mxfp8"
        self.scale_dtype = E4M3 if self.input_type == "nvfp4" else torch.uint8
        self.tokens = self.decoded_tokens()

    def decoded_tokens(self):
        codes = self.arguments["hidden_states"]
        scales = self.arguments.get("hidden_states_scale")
        if scales is None:
            return codes.float()
        if self.is_deepseek:
            return codes.float() * scales.T.repeat_interleave(128, 1)
        if self.input_type == "fp8-token":
            assert scales.dtype == torch.float32 and scales.shape == (len(codes), 1) and scales.is_contiguous()
            return codes.float() * scales
        assert scales.dtype == (E4M3 if self.is_fp4 else torch.uint8)
        assert codes.shape[1] % 128 == 0
        return decoded(codes[None], scales.view(self.scale_dtype)[None])[0]

    def routing(self):
        packed = self.arguments.get("topk_ids")
        if packed is not None:
            return packed >> 16, packed.short().view(torch.bfloat16).float()
        logits, ids = self.arguments["routing_logits"].topk(self.arguments["top_k"])
        return ids, logits.softmax(-1)

    def in_row_order(self, stack, gated):
        if not self.arguments.get("use_shuffled_weight", True):
            return stack
        if self.is_deepseek:
            return unshuffle(stack, gated=False, tile=16)
        return unshuffle(stack, gated)

    def weights(self, gemm, gated):
        codes = self.arguments[f"{gemm}_weights"]
        assert (codes.ndim == 4) == (self.is_int4 or self.arguments.get("weight_layout") == BLOCK_MAJOR)
        codes = self.in_row_order(unblock(codes).view(torch.uint8), gated).view(codes.dtype)
        scales = self.arguments.get(f"{gemm}_weights_scale")
        if self.is_int4:
            return decoded_int4(codes, self.in_row_order(unswizzle(scales, *scales.shape[1:]), gated))
        if self.input_type == "fp8-token":
            row_scales = self.arguments[f"{gemm}_per_channel_weight_scale"]
            assert row_scales.dtype == torch.float32 and row_scales.shape == codes.shape[:2]
            return codes.float() * self.in_row_order(row_scales, gated)[..., None]
        if scales is not None and not self.is_deepseek:
            scales = self.in_row_order(unswizzle(scales, *scales.shape[1:]), gated).view(self.scale_dtype)
        return decoded(codes, scales)

    def bias(self, gemm, weights, gated):
        bias = self.arguments.get(f"{gemm}_bias")
        if bias is None:
            return None
        assert bias.dtype == torch.float32
        if gemm == "gemm2":
            assert self.is_fp4 or bias.shape[1] == self.tokens.shape[1], "it must be as wide as the padded tokens"
            count, rows, _ = weights.shape
            bias = bias.flatten()[: count * rows].view(count, rows)  # the GEMM has only its address
        return self.in_row_order(bias, gated)

    def output(self):
        arguments = self.arguments
        assert arguments["num_experts"] % 4 == 0
        assert arguments["intermediate_size"] % 128 == 0
        activation_type = ActivationType.Swiglu if self.is_int4 else arguments["activation_type"]
        gated = activation_type != ActivationType.Relu2
        fc1 = self.weights("gemm1", gated)
        fc2 = self.weights("gemm2", gated=False)
        fc1_bias = self.bias("gemm1", fc1, gated)
        fc2_bias = self.bias("gemm2", fc2, gated=False)
        hidden_size = arguments.get("valid_hidden_size", self.tokens.shape[1])
        assert self.stem == "bf16" or fc2.shape[1] == round_up(hidden_size, 128)
        word = "scales" if self.stem == "fp8_per_tensor_scale" else "scale"
        fc1_scale = arguments.get(f"output1_{word}_scalar")
        gate_scale = arguments.get(f"output1_{word}_gate_scalar")
        fc2_scale = arguments.get(f"output2_{word}_scalar")

        def expert_output(expert):
            fc1_output = self.tokens @ fc1[expert].T + of_expert(fc1_bias, expert, 0)
            clamp = clamp_of(expert, arguments, ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"))
            hidden = activate(fc1_output, activation_type, of_expert(gate_scale, expert, 1), clamp)
            hidden = rounded(hidden * of_expert(fc1_scale, expert, 1), self.input_type, 1)
            return (hidden @ fc2[expert].T + of_expert(fc2_bias, expert, 0)) * of_expert(fc2_scale, expert, 1)

        ids, weights = self.routing()
        return mix(ids, weights, expert_output)[:, :hidden_size]


def trtllm_moe(stem, **arguments):
    return [TrtllmCall(stem, arguments).output()]


class FusedMoe(SimpleNamespace):
    @property
    def MoELayer(self):
        raise RuntimeError("cuTile requires cuda-tile, which is not simulated")


def simulated_modules():
    """Return stand-ins for FlashInfer's modules, by their names in `sys.modules`."""
    fused_moe = FusedMoe(cutlass_fused_moe=cutlass_fused_moe, ActivationType=ActivationType)
    for stem in TRTLLM_STEMS:
        setattr(fused_moe, f"trtllm_{stem}_moe", partial(trtllm_moe, stem))
        setattr(fused_moe, f"trtllm_{stem}_routed_moe", partial(trtllm_moe, stem))
    return {
        "flashinfer": SimpleNamespace(fused_moe=fused_moe),
        "flashinfer.jit": SimpleNamespace(fused_moe=SimpleNamespace()),
    }

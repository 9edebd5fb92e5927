"""A checkpoint as an engine would compute it: with its activations quantized too, or on the real fused kernel."""

import os
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeconv.errors import MoeconvError
from moeconv.kernels.choice import KernelChoice, arch_of
from moeconv.kernels.kernel import Kernel
from moeconv.kernels.layer import PackedLayer, unavailable
from moeconv.kernels.packing import Packing
from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.structure import MlpSpec
from moeconv.models.matrices import load_scalars
from moeconv.models.model import Model
from moeconv.models.runner.experts import StreamedExperts
from moeconv.models.runner.runner import Routed, Runner
from moeconv.numerics.backends import FASTEST, load_backend
from moeconv.numerics.formats import E4M3, Format
from moeconv.numerics.rounding import Rounding
from moeconv.numerics.tensor import QuantizedTensor


def rounded_inputs(fmt: Format, values: Tensor, static_scale: Tensor | None) -> Tensor:
    """What a kernel for this format multiplies with."""
    coding, flat = fmt.coding, values.flatten(0, -2).contiguous()
    if fmt.activations == "unquantized" or not len(flat):
        return values
    if coding.scale_type in ("e8m0", "e4m3"):
        codes, scales = load_backend(FASTEST[values.device.type]).encode(flat[None], coding, Rounding(), static_scale)
        return QuantizedTensor(fmt, codes, scales, static_scale).decode().view_as(values)
    # Under float scales: one for each token's run of a block's width, or one for the whole batch.
    width = coding.block_of(1, flat.shape[1])[1]
    runs = pad(flat, (0, -flat.shape[1] % width)).unflatten(1, (-1, width))
    amax = runs.abs().amax(2, keepdim=True) if coding.block else runs.abs().amax()
    scale = amax.clamp(min=1e-10) / E4M3.largest if static_scale is None else static_scale
    rounded = (runs / scale).clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn).float() * scale
    return rounded.flatten(1)[:, : flat.shape[1]].reshape(values.shape)


def fits_in_memory(model: Model, device: torch.device) -> bool:
    """In float32, with room to spare."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sum(4 * torch.Size(weight.shape).numel() for weight in model.weights.values()) < free / 3


def serving_runner(
    model: Model, device: torch.device, simulate: bool, kernel: KernelChoice | None = None, resident: bool = False
) -> tuple[Runner, str]:
    """Also says what becomes of the activations."""

    @cache
    def rounding(names: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
        weights = [model.weights[name] for name in names]
        if not simulate or (fmt := weights[0].format) is None:
            return lambda values: values
        return partial(rounded_inputs, fmt, static_scale=_static_scale(model, weights, device))

    def round_experts(mlp: MlpSpec, down: bool, values: Tensor) -> Tensor:
        return rounding(tuple(mlp.weights("down" if down else "up")))(values)

    streamed = StreamedExperts(model, device, round_experts, resident)
    kernels = {
        mlp.module: _kernel(model, mlp, kernel, device)
        for _, mlp in model.routed
        if kernel and model.stored(mlp).format
    }

    def experts(routed: Routed) -> Tensor:
        mlp = routed.layer.routed
        assert mlp is not None
        return _on_kernel(model, mlp, kernels[mlp.module], routed) if mlp.module in kernels else streamed(routed)

    runner = Runner(model, device, experts, lambda name, values: rounding((name,))(values), resident)
    quantizes = simulate and any(
        weight.format and weight.format.activations != "unquantized" for weight in model.weights.values()
    )
    ran = ", ".join(dict.fromkeys(f"kernel {each.label}" for each in kernels.values()))
    return runner, ran or ("simulated" if quantizes else "unquantized")


def _static_scale(model: Model, weights: list[StoredWeight], device: torch.device) -> Tensor | None:
    """The engines take a layer's largest."""
    if not weights[0].format or weights[0].format.activations != "static":
        return None
    if (scales := load_scalars(model.folder, weights, "input_scale", device)) is None:
        raise MoeconvError(
            f"{weights[0].module} or a sibling has no input scale. Run `moeconv verify`, or pass --weights-only."
        )
    return scales.amax(0, keepdim=True)


def _kernel(model: Model, mlp: MlpSpec, choice: KernelChoice, device: torch.device) -> Kernel:
    stored = model.stored(mlp)
    fitting = KernelChoice(choice.kernel, arch_of(device)).fitting(stored.format, model.activation, stored.has_biases)
    usable = [each for each in fitting if stored.has_input_scales or not each.static_inputs]
    for kernel in usable:
        if not unavailable(kernel, device):
            return kernel
    reason = unavailable(usable[0], device) if usable else f"{fitting[0].id} needs input scales, and the model has none"
    raise MoeconvError(f"--kernel was given, and none can run: {reason}.")


def _on_kernel(model: Model, mlp: MlpSpec, kernel: Kernel, routed: Routed) -> Tensor:
    experts = model.stored(mlp).load(model.folder, range(mlp.count), routed.tokens.device)
    packing = Packing.of(kernel.layout, experts)
    layer = PackedLayer(kernel, packing, packing.pack(experts), routed.ids.shape[1])
    batches = zip(*(each.split(4096) for each in (routed.tokens, routed.ids, routed.weights)), strict=True)
    return torch.cat([layer(*batch).float() for batch in batches])

"""Each test runs on the CPU back end, and on Triton's: on a GPU if there is one, and otherwise in its interpreter."""

import pytest
import torch

from moeconv import MoeconvError, WeightSync
from moeconv.numerics.backends import BACKENDS, FASTEST
from tests.conversion.sync.served import EXPERTS, make_served, scheme_of, stacked, trainer_weights
from tests.support.checkpoints import load

GATE, UP, DOWN = (f"{EXPERTS}.1.{name}_proj.weight" for name in ("gate", "up", "down"))
CODINGS = [
    *((name, None) for name in ("fp8", "fp8-block", "fp8-channel", "mxfp8", "mxfp4", "nvfp4")),
    *((name, "BF16") for name in ("fp8-block", "fp8-channel")),  # which makes their scales powers of two
]
# A quiet NaN, the NaNs with the most and the least bits set, and both infinities.
BAD_BITS = {torch.bfloat16: [0x7FC0, -1, 0x7F81, 0x7F80, -0x80], torch.float32: [-1], torch.float16: [0x7E00, 0x7C00]}


@pytest.fixture(params=["cpu", "triton"])
def device(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    name = BACKENDS[request.param].devices[0]
    monkeypatch.setitem(FASTEST, name, request.param)
    return name


def spoiled(tensor, bits=0x7FC0):
    """Return a copy in which one value has these bits."""
    copy = tensor.contiguous().clone()
    copy.view(torch.int16 if copy.itemsize == 2 else torch.int32).view(-1)[-3] = bits
    return copy


@pytest.mark.parametrize(("fmt", "scale_dtype"), CODINGS)
def test_the_bad_tensor_is_named(fmt, scale_dtype, device, tmp_path):
    weights = trainer_weights()
    served = make_served(tmp_path, scheme_of(fmt, "compressed-tensors"), weights, scale_dtype)
    sync = WeightSync(served, rounding="absmax")
    for dtype, patterns in BAD_BITS.items():
        for bits in patterns:
            with pytest.raises(MoeconvError, match=rf"infinity in {DOWN}\. "):
                list(sync({DOWN: spoiled(weights[DOWN].to(device, dtype), bits)}))
    with pytest.raises(MoeconvError, match=rf"infinity in {GATE}\. "):
        list(sync({GATE: spoiled(weights[GATE].to(device)), UP: weights[UP].to(device)}))
    largest = torch.full_like(weights[DOWN], torch.finfo(torch.bfloat16).max, device=device)
    assert len(list(sync({DOWN: largest, "lm_head.weight": largest}))) > 2


def test_tensors_that_no_encoder_reads(qwen, family, device, monkeypatch):
    monkeypatch.setattr("moeconv.conversion.sync.finite._FLAGS_AT_ONCE", 2)
    valid = {name: tensor.to(device) for name, tensor in load(qwen).items() if "norm" in name}
    valid |= {"empty": torch.ones(0), "steps": torch.tensor(3)}
    gpt_oss, _ = family("gpt_oss")
    bias = f"{EXPERTS}.down_proj_bias"
    packed = {"kernel": "trtllm", "arch": "sm100"}
    cases = [
        (WeightSync(qwen, format="mxfp8"), "lm_head.weight", load(qwen)["lm_head.weight"]),
        (WeightSync(gpt_oss, format="mxfp4"), bias, load(gpt_oss)[bias]),
        (WeightSync(qwen, **packed), f"{EXPERTS}.down_proj", torch.ones(4, 256, 128, dtype=torch.bfloat16)),
        (WeightSync(gpt_oss, format="mxfp4", **packed), bias, load(gpt_oss)[bias]),
    ]
    for sync, name, tensor in cases:
        with pytest.raises(MoeconvError, match=rf"infinity in {name}\. "):
            list(sync(valid | {name: spoiled(tensor.to(device))}))


@pytest.mark.parametrize("dtype", BAD_BITS)
def test_what_passes_through_is_checked(qwen, dtype, device):
    sync = WeightSync(qwen, format="mxfp8")
    valid = {"model.norm.weight": torch.ones(256, device=device)}
    for bits in BAD_BITS[dtype]:
        head = spoiled(torch.ones(128, 256, dtype=dtype, device=device), bits)
        with pytest.raises(MoeconvError, match=r"infinity in lm_head\.weight\. "):
            list(sync(valid | {"lm_head.weight": head}))


@pytest.mark.parametrize(("fmt", "scale_dtype"), CODINGS)
def test_what_has_been_written_when_it_raises(fmt, scale_dtype, device, tmp_path):
    weights = stacked(trainer_weights())
    down = f"{EXPERTS}.down_proj"
    served = make_served(tmp_path, scheme_of(fmt, "compressed-tensors"), weights, scale_dtype)
    buffers = {name: tensor.to(device) for name, tensor in load(served).items() if name.startswith(down)}
    with pytest.raises(MoeconvError, match=f"infinity in {down}"):
        WeightSync(served).update({down: spoiled(weights[down].to(device))}, buffers)
    if FASTEST[device] == "cpu":
        assert not any(buffer.view(torch.uint8).any() for buffer in buffers.values())
    else:
        scales = buffers.get(f"{down}_weight_global_scale", buffers[f"{down}_weight_scale"])
        bad = scales == 255 if scales.dtype == torch.uint8 else scales.isnan()
        assert (bad[0].sum(), bad[1].sum()) == (0, 1)


def test_leaving_the_loop_early_does_not_hide_it(qwen, device):
    sync = WeightSync(qwen, format="mxfp8")
    good = {"lm_head.weight": torch.ones(8, device=device)}
    with pytest.raises(MoeconvError, match=r"infinity in lm_head\.weight"):
        next(sync({"lm_head.weight": good["lm_head.weight"] / 0}))
        next(sync(good))
    assert list(dict(sync(good))) == ["lm_head.weight"]

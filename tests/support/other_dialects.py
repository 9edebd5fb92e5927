"""Puts a `Release` in Quark's forms, in `w4afp8`, and in ModelOpt's FP8 per channel."""

import torch

from tests.support import encoders
from tests.support.encoders import Encoded

MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
FP8_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "symmetric": True}
FP8_CHANNEL = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "symmetric": True}
FP8_TOKEN = FP8_CHANNEL | {"ch_axis": 1}
FP8_BLOCK = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128], "symmetric": True}
FP8_GROUP = {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128, "ch_axis": -1, "symmetric": True}
INPUT_SCALE = 2.0**-5


def quark_layer(weight, inputs, dynamic=True):
    return {
        "weight": weight | {"is_dynamic": False},
        "input_tensors": inputs and inputs | {"is_dynamic": dynamic},
        "output_tensors": None,
        "bias": None,
    }


def quark_config(layer, exclude, by_pattern=None):
    export = {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"}
    return {
        "quant_method": "quark",
        "global_quant_config": layer,
        "layer_quant_config": by_pattern or {},
        "layer_type_quant_config": {},
        "exclude": exclude,
        "export": export,
    }


def fp8_rows(weight):
    """Quark and ModelOpt store these scales as a vector."""
    encoded = encoders.fp8_blocks(weight, 1, weight.shape[1])
    return Encoded(encoded.values, encoded.codes, encoded.scales[:, 0])


def signed_int4(weight):
    """Two's complement in groups of 128, with each even column in a low nibble. The scales are float32."""
    scales = encoders.block_amax(weight, 1, 128) / 7
    each = encoders.spread(scales, 1, 128, weight.shape)
    integers = (weight.float() / each).round().clamp(-8, 7).int()
    low, high = integers[:, 0::2], integers[:, 1::2]
    return Encoded(integers * each, (high * 16 + low % 16).to(torch.int8), scales)


def add_input_scales(release, names=None):
    """Gives each quantized weight one. `names` replaces the last names of the modules."""
    for name in release.values:
        parent, last, _ = name.rsplit(".", 2)
        release.tensors[f"{parent}.{(names or {}).get(last, last)}.input_scale"] = torch.tensor([INPUT_SCALE])

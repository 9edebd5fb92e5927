"""Run tests/conversion/sync and tests/numerics on a GPU too: there their Triton cases use it."""

import warnings

import pytest
import torch

from moeconv import MoeconvError, WeightSync
from tests.conversion.sync.served import assert_decodes_to, every_storage_scheme, make_served, stacked, trainer_weights
from tests.support.checkpoints import assert_same_tensors, load


def on_gpu(weights):
    return {name: tensor.cuda() for name, tensor in weights.items()}


@every_storage_scheme
def test_every_scheme_gets_the_cpus_bytes(scheme, scale_dtype, tmp_path):
    weights = stacked(trainer_weights()) if scheme.stacked else trainer_weights()
    sync = WeightSync(make_served(tmp_path, scheme, weights, scale_dtype))
    update = dict(sync(on_gpu(weights)))
    assert_same_tensors(update, dict(sync(weights)))
    assert_decodes_to(scheme, update, weights)


@pytest.mark.parametrize("fmt", ["fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4"])
def test_one_wait_finds_every_bad_tensor(qwen, fmt):
    sync, weights = WeightSync(qwen, format=fmt), on_gpu(load(qwen))
    buffers = {name: tensor.clone() for name, tensor in sync(weights)}
    up = "model.layers.1.mlp.experts.2.up_proj.weight"
    weights[up][77, 131], weights["lm_head.weight"][5, 9] = torch.nan, -torch.inf
    with warnings.catch_warnings(record=True) as caught, pytest.raises(MoeconvError) as raised:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            sync.update(weights, buffers)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert up in str(raised.value) and "lm_head.weight" in str(raised.value) and "gate" not in str(raised.value)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1

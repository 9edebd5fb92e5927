"""Run tests/conversion/sync and tests/numerics on a GPU too: there their Triton cases use it.

These tests start no process or thread. They round by absmax and compare with the torch back end, so a cold host
compiles neither the scale search nor the CPU kernels for them.
"""

import warnings

import pytest
import torch

from moeconv import MoeconvError, WeightSync
from moeconv.numerics.backends import FASTEST
from tests.conversion.sync.served import (
    EXPERTS,
    assert_decodes_to,
    every_storage_scheme,
    make_served,
    scheme_of,
    stacked,
    trainer_weights,
)
from tests.support.checkpoints import assert_same_tensors


def on_gpu(weights):
    return {name: tensor.cuda() for name, tensor in weights.items()}


@every_storage_scheme
def test_every_scheme_gets_the_torch_back_ends_bytes(scheme, scale_dtype, tmp_path, monkeypatch):
    monkeypatch.setitem(FASTEST, "cpu", "torch")
    weights = stacked(trainer_weights()) if scheme.stacked else trainer_weights()
    sync = WeightSync(make_served(tmp_path, scheme, weights, scale_dtype), rounding="absmax")
    update = dict(sync(on_gpu(weights)))
    assert_same_tensors(update, dict(sync(weights)))
    assert_decodes_to(scheme, update, weights)


@pytest.mark.parametrize("fmt", ["fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "int4", "int8"])
def test_one_wait_finds_every_bad_tensor(fmt, tmp_path):
    """It has the shapes of the test above, so that nothing more is compiled for it."""
    served = make_served(tmp_path, scheme_of(fmt, "compressed-tensors"), trainer_weights())
    sync = WeightSync(served, rounding="absmax")
    weights = on_gpu(trainer_weights())
    buffers = {name: tensor.clone() for name, tensor in sync(weights)}
    up = f"{EXPERTS}.1.up_proj.weight"
    weights[up][77, 131] = torch.nan
    weights["lm_head.weight"][5, 9] = -torch.inf

    with warnings.catch_warnings(record=True) as caught, pytest.raises(MoeconvError) as raised:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            sync.update(weights, buffers)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert up in str(raised.value)
    assert "lm_head.weight" in str(raised.value)
    assert "gate" not in str(raised.value)
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) == 1

"""One of two ranks that shard a model with FSDP2, and save the update that they get from it.

python -m tests.conversion.sync.fsdp_rank MODEL FOLDER RANK
"""

import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from moeconv import WeightSync
from tests.support.checkpoints import load, save


def main(model, folder, rank):
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=int(rank), world_size=2)
    trainer = torch.nn.ParameterDict({name.replace(".", "/"): tensor for name, tensor in load(model).items()})
    wrapper = torch.nn.Module()
    wrapper.module = trainer
    fully_shard(wrapper, mesh=init_device_mesh("cpu", (2,)))
    for parameter in wrapper.parameters():
        assert isinstance(parameter, DTensor)
        assert 2 * parameter.to_local().numel() == parameter.numel()
    sync = WeightSync(model, format="mxfp8", rename=lambda name: name.removeprefix("module.").replace("/", "."))
    save(f"{folder}/{rank}", dict(sync(wrapper.named_parameters())), {})
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

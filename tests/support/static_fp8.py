import torch

from tests.support.checkpoints import edited


def make_static(dynamic, folder):
    """A per-tensor FP8 checkpoint with input scales added."""

    def add(tensors):
        names = [name.replace("weight_scale", "input_scale") for name in tensors if name.endswith("weight_scale")]
        tensors |= dict.fromkeys(names, torch.tensor(0.02))

    return edited(dynamic, folder, add, lambda config: config["quantization_config"].update(activation_scheme="static"))

import torch

from tests.support.checkpoints import edited
from tests.support.edits import declare


def make_static(dynamic, folder):
    """Copies a per-tensor FP8 checkpoint with dynamic activations, and gives the copy static input scales."""

    def add_input_scales(tensors):
        for name in list(tensors):
            if name.endswith("weight_scale"):
                tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.02)

    return edited(dynamic, folder, add_input_scales, declare(activation_scheme="static"))

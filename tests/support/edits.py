"""Changes to a checkpoint, for `edited`. Each changes a dictionary of tensors, or a config, in place."""

import re

import torch

from tests.support import encoders

SKIP_LIST_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert")


def change_all(ending, change):
    """Replaces every tensor whose name has this ending with `change(tensor)`."""

    def edit(tensors):
        for name in tensors:
            if name.endswith(ending):
                tensors[name] = change(tensors[name])

    return edit


def change_in_place(name, change):
    """Calls `change` on one tensor, which it must change in place."""
    return lambda tensors: change(tensors[name])


def add(name, tensor):
    """Adds a tensor, or replaces the one of that name."""
    return lambda tensors: tensors.update({name: tensor})


def scale(name, factor):
    return change_in_place(name, lambda tensor: tensor.mul_(factor))


def set_byte(name, value):
    """Overwrites one byte in the first row of a tensor."""
    return change_in_place(name, lambda tensor: tensor.view(torch.uint8).view(-1)[5:6].fill_(value))


def zero_bytes(pattern):
    """Zeroes every tensor whose name the regular expression matches."""

    def edit(tensors):
        for name, tensor in tensors.items():
            if re.search(pattern, name):
                tensor.view(torch.uint8).zero_()

    return edit


def rename(old, new):
    def edit(tensors):
        renamed = {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}
        tensors.update(renamed)

    return edit


def drop(*words):
    """Removes the tensors whose names contain all of these words."""

    def edit(tensors):
        for name in list(tensors):
            if all(word in name for word in words):
                del tensors[name]

    return edit


def exchange(first, second):
    """Exchanges each tensor that has `first` in its name with the one that has `second` there."""

    def edit(tensors):
        for name in [name for name in tensors if first in name]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return edit


def unquantize(word):
    """Replaces the 8-bit weights that have this word in their names with BF16 ones."""

    def edit(tensors):
        drop(word, "scale")(tensors)
        for name in tensors:
            if word in name:
                tensors[name] = torch.full(tensors[name].shape, 0.02).bfloat16()

    return edit


def encode(pattern, fmt):
    """Quantizes the weights whose modules the regular expression matches, each with a scale of its own.

    `fmt` is fp8 or fp8-block in the native dialect, or nvfp4 in ModelOpt's.
    """

    def edit(tensors):
        for name in [name for name in tensors if re.search(rf"({pattern})\.weight$", name)]:
            if fmt == "nvfp4":
                encoded = encoders.nvfp4(tensors[name])
                tensors[f"{name}_scale_2"] = encoded.global_scale
                tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.002)
            else:
                encoded = (encoders.fp8_tensor if fmt == "fp8" else encoders.fp8_blocks)(tensors[name])
            tensors[name] = encoded.codes
            tensors[f"{name}_scale_inv" if fmt == "fp8-block" else f"{name}_scale"] = encoded.scales

    return edit


def stack_experts(tensors):
    """Stores each layer's four fp8-block experts as two 3-D tensors, as transformers saves them."""

    def pop_stack(module, projection, suffix):
        return torch.stack([tensors.pop(f"{module}.{expert}.{projection}_proj.{suffix}") for expert in range(4)])

    modules = {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}
    for module in modules:
        for suffix, stacked_suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate_and_up = [pop_stack(module, "gate", suffix), pop_stack(module, "up", suffix)]
            tensors[f"{module}.gate_up_proj{stacked_suffix}"] = torch.cat(gate_and_up, 1)
            tensors[f"{module}.down_proj{stacked_suffix}"] = pop_stack(module, "down", suffix)


def add_third_layer(tensors):
    """Copies layer 1 to layer 2, which in a model of two layers is where an MTP layer is."""
    tensors.update({name.replace("model.layers.1", "model.layers.2"): value for name, value in tensors.items()})


def configure(**settings):
    """Sets keys of the config."""
    return lambda config: config.update(settings)


def declare(**settings):
    """Sets keys of the quantization config."""
    return lambda config: config["quantization_config"].update(settings)


def change_skip_list(change):
    """Replaces the skip list, under each key that holds it, with `change(entries)`."""

    def edit(config):
        quantization = config["quantization_config"]
        for key in SKIP_LIST_KEYS:
            if key in quantization:
                quantization[key] = change(quantization[key])

    return edit


def skip_only(*entries):
    return change_skip_list(lambda _: list(entries))


def skip_also(entry):
    return change_skip_list(lambda entries: [*entries, entry])


def unskip(pattern):
    """Removes the skip list's entries that the regular expression matches."""
    return change_skip_list(lambda entries: [entry for entry in entries if not re.search(pattern, entry)])

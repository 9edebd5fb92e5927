"""Models that consist of names and shapes alone, to hold to a skeleton."""

from dataclasses import replace

from moeconv.models.dialects.stored import StoredWeight
from moeconv.models.families.config import ModelConfig
from moeconv.models.families.structure import Layer
from moeconv.models.skeleton.skeleton import EXPERTS, outline_modules


def model_of(sample, seed):
    """Returns the model that transformers built for a sample, under the names of the checkpoint `seed`."""
    layers_name = seed.layers[0].name.rpartition(".")[0]
    roles = outline_modules(seed.family)
    shapes = {}
    for name, shape in sample.outer.items():
        role, _, parameter = name.partition(".")
        parts = [roles[role][0], parameter] if role in roles else [*layers_name.split(".")[:-1], name]
        shapes[".".join(parts)] = shape

    layers = []
    for index, tensors in enumerate(sample.layers):
        mlps = (seed.routed[0][1],) if EXPERTS in tensors else ()
        layers.append(Layer(f"{layers_name}.{index}", index, False, mlps, ()))
        shapes |= {f"{layers_name}.{index}.{name}": shape for name, shape in tensors.items() if name != EXPERTS}
    return replace(
        seed,
        checkpoint=replace(seed.checkpoint, config=sample.settings),
        config=ModelConfig(sample.settings, seed.family.config_keys),
        weights={name: StoredWeight(name, shape, {}) for name, shape in shapes.items()},
        layers=layers,
    )

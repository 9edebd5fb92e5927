"""What `quantize` plans to write for a source in each scheme, whether or not the engines' rules allow it.

The loaders are judged on names, shapes and configs, so the weights stay zero. That makes a sweep ten times as quick.
"""

import json
import os
import shutil
import struct
from dataclasses import replace
from unittest import mock

from moeconv.conversion.planning.plan import with_side_files
from moeconv.conversion.planning.quantization import plan_quantization
from moeconv.conversion.recipe import Recipe
from moeconv.engines.engine import Engine
from moeconv.engines.obstacles import find_obstacles
from moeconv.engines.rules import Verdict
from moeconv.models.dialects.scheme import schemes_of
from moeconv.numerics.formats import all_formats, target_formats


def recipes(family):
    """Each scheme that `quantize` can write for the family, with a recipe that asks for its format."""
    found = {}
    for name, fmt in target_formats().items():
        found |= dict.fromkeys(schemes_of(fmt), Recipe(format=name, calibrated=not fmt.calibrated))
        if fmt.calibrated:
            found |= dict.fromkeys(schemes_of(all_formats()[fmt.calibrated]), Recipe(format=name, calibrated=True))
    return {
        scheme: recipe
        for scheme, recipe in found.items()
        if scheme.is_written_for(family) and any(rule.get("loads") for rule in scheme.engines.values())
    }


def title(scheme):
    """Two schemes may have one label, and differ in what they call the codes."""
    return f"{scheme.label} {scheme.suffixes['codes']}"


def plan_in(scheme, model, recipe):
    def judge(engine, family, schemes, mixed=False):
        return Verdict.LOADS if scheme in schemes else Verdict.REFUSES

    def only_flags(*arguments):
        return [obstacle for obstacle in find_obstacles(*arguments) if obstacle.limit.flags]

    with (
        mock.patch.object(Engine, "judge", judge),
        mock.patch("moeconv.conversion.planning.dialect_choice.verdict_on_experts", return_value=Verdict.LOADS),
        mock.patch("moeconv.conversion.planning.serving.find_obstacles", only_flags),
    ):
        return plan_quantization(model, replace(recipe, dialect=scheme.dialect))


def write_hollow(plan, folder):
    folder.mkdir(parents=True)
    for name in with_side_files(plan, ()).side_files:
        shutil.copy(plan.model.folder / name, folder / name)
    for name, content in plan.configs.items():
        (folder / name).write_bytes(content)
    for shard in plan.shards.shards:
        (folder / shard.name).write_bytes(shard.header)
        os.truncate(folder / shard.name, shard.nbytes)
    for tensor in plan.shards.tensors.values():
        if tensor.name.endswith(".input_amax"):  # vLLM refuses a zero here
            with (folder / tensor.file).open("r+b") as file:
                file.seek(tensor.offset)
                file.write(struct.pack("<f", 1))
    stem = plan.shards.shards[0].name.partition(".")[0].partition("-")[0]
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(plan.shards.index()))
    return folder

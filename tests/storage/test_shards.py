"""A shard plan keeps together what belongs together, and gives files that the safetensors library reads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from moeconv.storage.header import ITEM_BYTES, TensorInfo
from moeconv.storage.shards import SameShard, plan_shards


def expert(index):
    return [TensorInfo(f"{index}.codes", "U8", (1000,)), TensorInfo(f"{index}.scales", "U8", (10,))]


def file_order(plan):
    return [tensor.name for tensor in sorted(plan.tensors.values(), key=lambda tensor: tensor.offset)]


def test_the_same_parts_of_a_stack_lie_side_by_side():
    groups = [*SameShard.stacked([expert(0), expert(1)]), SameShard(expert(2))]
    expected = ["0.codes", "1.codes", "0.scales", "1.scales", "2.codes", "2.scales"]
    assert file_order(plan_shards(groups, None)) == expected


@pytest.mark.parametrize(("max_bytes", "shard_count"), [(1, 4), (3000, 2), (None, 1)])
def test_a_group_is_never_split(max_bytes, shard_count):
    plan = plan_shards(SameShard.stacked(expert(index) for index in range(4)), max_bytes)
    assert len(plan.shards) == shard_count
    assert all(plan.tensors[f"{index}.codes"].file == plan.tensors[f"{index}.scales"].file for index in range(4))


@given(st.lists(st.tuples(st.sampled_from(["U8", "BF16", "F32"]), st.integers(1, 50)), min_size=1, max_size=12))
def test_the_library_reads_every_shard(sizes):
    tensors = [TensorInfo(f"t{index}", dtype, (length,)) for index, (dtype, length) in enumerate(sizes)]
    plan = plan_shards([SameShard([tensor]) for tensor in tensors], 1000)
    shapes = {}
    for shard in plan.shards:
        assert shard.nbytes <= 1000
        shapes |= {name: value.shape for name, value in load(shard.header.ljust(shard.nbytes, b"\0")).items()}
    assert shapes == {tensor.name: tensor.shape for tensor in tensors}
    assert all(tensor.offset % ITEM_BYTES[tensor.dtype] == 0 for tensor in plan.tensors.values())

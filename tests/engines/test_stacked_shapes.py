"""Both engines index every tensor of Step's three stacks by expert, `weight_shape` too."""

import moeconv
from tests.support.checkpoints import load
from tests.support.zoo import EXPERTS, HIDDEN, WIDTH


def test_a_stack_of_int4_experts_records_the_shape_of_each(zoo, tmp_path):
    moeconv.quantize(zoo("step3p7"), tmp_path, format="int4", rounding="absmax", backend="torch", device="cpu")
    shapes = {name: tensor.tolist() for name, tensor in load(tmp_path).items() if name.endswith(".weight_shape")}
    assert shapes
    for name, shape in shapes.items():
        assert shape == [[HIDDEN, WIDTH] if ".down_proj." in name else [WIDTH, HIDDEN]] * EXPERTS
    assert moeconv.verify(tmp_path, engine="vllm", headers_only=True).sound

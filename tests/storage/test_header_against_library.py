"""Our parser takes exactly the headers that the safetensors library takes, and reads the same tensors from them."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize

import moeconv
from moeconv import MoeconvError
from moeconv.storage.files import Files
from moeconv.storage.header import ITEM_BYTES, read_header
from tests.support.checkpoints import edited

FIELDS = '"dtype":"U8","shape":[2,3],"data_offsets":[0,6]'
PLAIN = f'{{"a":{{{FIELDS}}}}}'
VALUES = [
    *("null", "true", "0", "-0", "6", "6.0", "-1", "1e999", "NaN", "-Infinity", str(2**64), "1" + "0" * 400),
    *('"U8"', '"u8"', '"é"', r'"\u0000"', r'"\ud800"', r'"\udc00\ud800"', r'"\ud83d\ude00"', '"\t"'),
    *("[]", "[6]", "[0,6]", "[-0,6]", "[6,0]", "[0,6,6]", "[true,6]", '["U8",[6],[0,6]]', '["U8",[6],[0,6],1]'),
    *("{}", '{"k":"v"}', '{"k":1}', '{"k":1,"k":"v"}', '{"k":"v","k":"w"}', r'{"\ud800":"v"}', '{"U8":null}'),
    *("[" * depth + "]" * depth for depth in (125, 126)),
    f"{{{FIELDS}}}",
    '{"dtype":"U8","shape":[9],"data_offsets":[0,3]}',
    '{"dtype":"U8","dtype":[6],"shape":[0,6]}',
    *(f'{{"dtype":"F32","shape":[0],"data_offsets":[{offset},{offset}]}}' for offset in (0, 3, 6, 7)),
    f'{{"dtype":"U8","shape":[{2**62},{2**62},0],"data_offsets":[6,6]}}',
]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")

    def both_take(header, data=b"abcdef"):
        text = header.encode() if isinstance(header, str) else header
        content = len(text).to_bytes(8, "little") + text + data
        (folder / "shard").write_bytes(content)
        try:
            expected = {name: (*map(view.get, ("dtype", "shape", "data")),) for name, view in deserialize(content)}
        except SafetensorError:
            expected = None
        try:
            actual = {
                tensor.name: (tensor.dtype, list(tensor.shape), content[tensor.offset :][: tensor.nbytes])
                for tensor in read_header(Files(folder, "model"), "shard")
            }
        except MoeconvError:
            actual = None
        assert actual == expected, header
        return actual is not None

    return both_take


def test_encodings_and_padding(compare):
    assert all(compare(header) for header in (PLAIN, f" {PLAIN}", f"\r\n{PLAIN}\t  "))
    assert not any(compare(PLAIN.encode(codec)) for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32"))
    assert not any(compare(header) for header in ("", "[]", f"{PLAIN}\0", f"\f{PLAIN}", PLAIN * 2))
    assert not compare(PLAIN.replace('"a"', '"\ud800"').encode(errors="surrogatepass"))


@pytest.mark.parametrize(
    "template",
    [
        *(f'{{"{key}":@,"a":{{{FIELDS}}}}}' for key in ("__metadata__", "a", "b", r"\udc00")),
        *(f'{{"a":{{{FIELDS},"{key}":@}}}}' for key in ("extra", "dtype", "shape")),
        f'{{"a":{{{FIELDS}}},"a":@}}',
        f'{{"__metadata__":null,"__metadata__":@,"a":{{{FIELDS}}}}}',
        *(PLAIN.replace(part, "@") for part in ('"U8"', "[2,3]", "[0,6]", "6", '"a"')),
    ],
)
def test_every_odd_value_in_every_place(compare, template):
    for value in VALUES:
        compare(template.replace("@", value))


def test_every_dtype_of_the_library(compare):
    with pytest.raises(SafetensorError) as refusal:
        deserialize(len(PLAIN).to_bytes(8, "little") + PLAIN.replace("U8", "??").encode())
    assert set(str(refusal.value).partition("one of")[2].split("`")[1::2]) >= {"F4", "BF16"}
    for dtype in {*str(refusal.value).partition("one of")[2].split("`")[1::2], *ITEM_BYTES}:
        taken = [
            compare(f'{{"a":{{"dtype":"{dtype}","shape":[{count}],"data_offsets":[0,{size}]}}}}', bytes(size))
            for count in (1, 4)
            for size in {math.ceil(count * bits / 8) for bits in (4, 6, 8, 16, 32, 64)}
        ]
        assert any(taken), dtype


@settings(max_examples=500)
@given(data=st.data())
def test_fuzzed_bytes(compare, data):
    header = bytearray(f'{{"__metadata__":{{"k":"v"}}, "a":{{{FIELDS},"x":[1.5,"é"]}}}} '.encode())
    pieces = st.sampled_from([value.encode() for value in (*VALUES, *'{}[],:"\\ 019e.-')]) | st.binary(max_size=2)
    for _ in range(data.draw(st.integers(1, 2))):
        start = data.draw(st.integers(0, len(header)))
        header[start : start + data.draw(st.integers(0, 3))] = data.draw(pieces)
    compare(bytes(header))


def test_verify_faults_metadata_that_is_not_text(qwen, tmp_path):
    shard = edited(qwen, tmp_path) / "model.safetensors"
    shard.write_bytes(shard.read_bytes().replace(b'"format":"pt"', b'"format":1234', 1))
    assert [finding.code for finding in moeconv.verify(tmp_path).findings] == ["file-damaged"]

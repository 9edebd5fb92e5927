import shutil

import pytest


@pytest.fixture
def quantized_copy(converted, tmp_path):
    """From a format to a copy of the tiny Qwen3-MoE in it. An evaluation is stored in the folder, so it needs one."""
    return lambda fmt: shutil.copytree(converted(fmt, "qwen3_moe"), tmp_path / fmt)

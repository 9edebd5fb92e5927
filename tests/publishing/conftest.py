import shutil

import pytest


@pytest.fixture
def folder(converted, tmp_path):
    """A quantized model that a test may change, with its source's card."""
    copy = shutil.copytree(converted("mxfp8"), tmp_path / "out")
    (copy / "README.md").write_text("---\nlicense: mit\ntags: [moe]\n---\n# Tiny\nIts own words.\n")
    return copy

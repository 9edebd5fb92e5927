from contextlib import closing

import pytest

from tests.engines.loaders.engine_load import Loader


@pytest.fixture(scope="session")
def loaders():
    """By engine. Each starts once, because that takes as long as forty loads."""
    with closing(Loader("vllm")) as vllm, closing(Loader("sglang")) as sglang:
        yield {"vllm": vllm, "sglang": sglang}

"""Every request that plans a Hub model survives ordinary trouble, and ends if the trouble does not."""

import json
import threading

import pytest

from moeconv import MoeconvError
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate
from tests.support.hub import Handler

REQUESTS = {"list": "/tree/", "config": "/config.json", "header": "00002-of-00003.safetensors"}
FAULTS = [429, 500, "drop", "drop in the body", "stall", "stall in the body"]


@pytest.fixture
def plant(hub, qwen, monkeypatch):
    """Makes GET requests whose path holds `word` fail in turn with `faults`, which it uses up."""
    hub.host("owner/tiny", qwen)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    ended = threading.Event()

    def plant(word, faults):
        class Faulty(Handler):
            def reply(self, value, status=200, headers=()):
                if self.command != "GET" or word not in self.path or not faults:
                    return super().reply(value, status, headers)
                fault = faults.pop(0)
                if isinstance(fault, int):
                    return super().reply({}, fault)
                if fault.endswith("body"):
                    data = value if isinstance(value, bytes) else json.dumps(value).encode()
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data[: len(data) // 2])
                if fault.startswith("stall"):
                    ended.wait()
                return 0

        hub.RequestHandlerClass = Faulty

    yield plant
    ended.set()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_failed_request_is_made_again(plant, qwen, kind, fault):
    faults = [fault]
    plant(REQUESTS[kind], faults)
    assert open_checkpoint(locate("owner/tiny")).tensors == open_checkpoint(locate(qwen)).tensors
    assert not faults


@pytest.mark.parametrize("fault", [500, "drop in the body"])
@pytest.mark.parametrize("kind", REQUESTS)
def test_lasting_trouble_is_explained(plant, kind, fault):
    plant(REQUESTS[kind], [fault] * 100)
    with pytest.raises(MoeconvError, match="could not be reached"):
        open_checkpoint(locate("owner/tiny"))


def test_a_mirror_that_pages_its_list_and_ignores_ranges(hub, qwen):
    class Mirror(Handler):
        def resolve(self, hub, repo, revision, name):
            del self.headers["Range"]
            super().resolve(hub, repo, revision, name)

        def reply(self, value, status=200, headers=()):
            if "/tree/" not in self.path:
                return super().reply(value, status, headers)
            if self.path.endswith("&page=2"):
                return super().reply(value[2:])
            return super().reply(value[:2], headers={"Link": f'<{hub.url}{self.path}&page=2>; rel="next"'})

    hub.host("owner/tiny", qwen)
    hub.RequestHandlerClass = Mirror
    remote, local = open_checkpoint(locate("owner/tiny")), open_checkpoint(locate(qwen))
    assert (remote.files.sizes, remote.tensors) == (local.files.sizes, local.tensors)


def test_a_repository_without_a_config(hub):
    hub.commit("owner/tiny", {"model.gguf": b""})
    with pytest.raises(MoeconvError, match=r"has no config\.json"):
        locate("owner/tiny")

"""Reads from the Hub, with the library's retries and timeout on every request."""

import time
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff

_WAITS = (1, 2, 4, 8, 8)  # seconds, as in the library, for the two failures that it does not retry


def list_files(repo: str, commit: str) -> dict[str, int]:
    """Return each file's size. `HfApi.list_repo_tree` would wait for ever on a stalled connection."""
    sizes: dict[str, int] = {}
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo}/tree/{commit}?recursive=true"
    while url:
        response = http_backoff("GET", url, headers=build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        sizes |= {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
        url = response.links.get("next", {}).get("url")
    return sizes


def download(repo: str, name: str, revision: str | None) -> Path:
    """Return the file's path in the cache. The library resumes a download, but gives up at a server's error."""
    for wait in _WAITS:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision))
        except HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
            time.sleep(wait)
    return Path(hub.hf_hub_download(repo, name, revision=revision))


def read_range(repo: str, name: str, revision: str | None, offset: int, count: int) -> bytes:
    """Return exactly `count` bytes of a file.

    `HfFileSystem` is not used, for two reasons. It looks the file up with a request that has no timeout, and so waits
    for ever on a stalled connection. And if a mirror ignores the range, it downloads the whole shard and takes that
    for the range. Here the reply is streamed, and dropped once the range has arrived.
    """
    url = hub.hf_hub_url(repo, name, revision=revision)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
    waits = list(_WAITS)
    while True:
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            start = 0 if response.status_code == 206 else offset
            try:
                return _take(response.iter_bytes(), start, count)
            except Exception:  # the library's retries end where the body of a stream begins
                if not waits:
                    raise
        time.sleep(waits.pop(0))


def _take(chunks: Iterable[bytes], start: int, count: int) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= start + count:
            return bytes(data[start : start + count])
    raise ConnectionError("the reply ended early")

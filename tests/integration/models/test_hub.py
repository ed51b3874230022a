"""Downloads from a mock Hugging Face Hub."""

import pytest
from huggingface_hub import constants, hf_hub_download

from conceptserve.models.loaders.base import model_build_context
from helpers import serve_http


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_accepts_timeout_beyond_poll_range(name, monkeypatch, tmp_path):
    def handle_request(request):
        headers = {"ETag": '"abc"', "X-Repo-Commit": "0" * 40, "Content-Length": 2}
        return 200, headers, b"" if request.command == "HEAD" else b"{}"

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, name, 1_500_000_000)
    with serve_http(handle_request) as url, model_build_context:
        path = hf_hub_download("owner/model", "config.json", endpoint=url, cache_dir=tmp_path)
    assert (tmp_path / path).read_bytes() == b"{}"
    assert getattr(constants, name) == 1_500_000_000

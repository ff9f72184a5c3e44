import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from hecopipe.core.errors import InputError
from hecopipe.model import hub


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.fixture
def failing_hub(request, monkeypatch):
    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(request.param)

    with HTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield request.param
        server.shutdown()


@pytest.mark.parametrize("failing_hub", [403, 404], indirect=True)
def test_a_hub_that_fails_is_named_with_its_answer(empty_cache, failing_hub):
    with pytest.raises(InputError, match=f"'some/model'.*127.0.0.1 answered {failing_hub}"):
        hub.download("some/model", weights=False)


def test_offline_mode_is_named(empty_cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"'some/model'.*HF_HUB_OFFLINE is set"):
        hub.download("some/model", weights=False)

from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers.utils import hub as transformers_hub

from tests.hub.stand_in import WRITER, Hub
from tests.loopback import serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(stand_in := Hub()) as url:
        stand_in.url = url
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr(transformers_hub, "_hf_api", None, raising=False)  # which keeps its first endpoint
        monkeypatch.setenv("HF_TOKEN", WRITER)
        yield stand_in

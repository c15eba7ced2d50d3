import pytest

from safetrain.tracing.rewrites import convolution, islands, site
from tests.fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(site, "_LARGE", 0)
    monkeypatch.setattr(islands, "_islands", {})
    monkeypatch.setattr(convolution, "onednn_is_on", lambda: True)  # so that plans are the same on any CPU

import pytest

from safetrain.tracing.rewrites import islands, site
from tests.fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(site, "_LARGE", 0)
    monkeypatch.setattr(islands, "_islands", {})

import pytest

from safetrain.tracing.rewrites import context, convolution, transpose, xla_clusters
from tests.fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(context, "_LARGE", 0)
    monkeypatch.setattr(xla_clusters, "_clusters", {})
    for module in (convolution, transpose):
        monkeypatch.setattr(module, "onednn_is_on", lambda: True)  # so that plans are the same on any CPU

import importlib.metadata

import pytest
import tensorflow as tf

from safetrain import SafeTrainError, metal
from safetrain.errors import SafeTrainWarning


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [tf.config.PhysicalDevice("GPU:0", "GPU")])
    metal.check_once.cache_clear()
    yield
    metal.check_once.cache_clear()


@pytest.fixture
def skipped_relu(monkeypatch):
    monkeypatch.setattr(tf.nn, "relu", tf.identity)


def install(monkeypatch, tensorflow, plugin):
    def version(name):
        if found := {"tensorflow": tensorflow, "tensorflow-metal": plugin}[name]:
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)


def test_a_gpu_on_linux_is_not_metal_and_is_not_checked(gpu, skipped_relu, monkeypatch):
    monkeypatch.setattr(metal.platform, "system", lambda: "Linux")
    assert not metal.active()
    metal.check_once()


def test_a_mac_without_a_visible_gpu_is_not_metal(mac, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    assert not metal.active()


def test_a_gpu_that_computes_correctly_passes_in_silence(mac, gpu):
    assert metal.active()
    metal.check_once()
    assert metal.wrong_results() is None


def test_a_skipped_relu_gets_one_warning_with_the_way_out(mac, gpu, skipped_relu):
    with pytest.warns(SafeTrainWarning, match=r"differs from NumPy.*set_visible_devices") as caught:
        metal.check_once()
        metal.check_once()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("tensorflow", "plugin", "fix"),
    [("2.20.0rc0", "1.2.0", "<2.20"), ("2.22.0", "1.1.0", "<2.20"), ("2.18.1", "1.1.0", "tensorflow-metal==1.2.0")],
)
def test_a_plugin_that_cannot_load_is_refused_with_the_fix(monkeypatch, tensorflow, plugin, fix):
    install(monkeypatch, tensorflow, plugin)
    with pytest.raises(SafeTrainError, match=f"{plugin}.*{tensorflow}.*pip install.*{fix}"):
        metal.refuse_broken_install()


@pytest.mark.parametrize(
    ("tensorflow", "plugin"), [("2.19.1", "1.2.0"), ("2.22.0", None), (None, "1.2.0"), ("2.22.0", "1.3.0")]
)
def test_other_installs_are_accepted(monkeypatch, tensorflow, plugin):
    install(monkeypatch, tensorflow, plugin)
    assert metal.broken_install() is None

import re

import pytest

from tests.memory.processes import ENVIRONMENT, run_python


def info_with(folder, tensorflow, *packages):
    """Run `safetrain info` where `import tensorflow` runs the given code and `packages` look installed."""
    (folder / "tensorflow.py").write_text(tensorflow)
    for name, version in packages:
        (metadata := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    result = run_python("-m", "safetrain", "info", cwd=folder, env=ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    return " ".join(result.stdout.split())


def test_info_shows_versions_devices_and_limits():
    import tensorflow as tf

    report = run_python("-m", "safetrain", "info").stdout
    assert re.search(rf"tensorflow +{tf.__version__}\n", report)
    assert re.search(r"devices +CPU:0", report)
    assert re.search(r"room left +[\d.]+ [MG]iB", report)


def test_info_explains_metal_on_a_tensorflow_that_cannot_load_it(tmp_path):
    packages = ("tensorflow", "2.20.0"), ("tensorflow-metal", "1.2.0")
    report = info_with(tmp_path, "raise OSError('Library not loaded')", *packages)
    assert "tensorflow-metal 1.2.0 can't be loaded by TensorFlow 2.20.0" in report
    assert "pip uninstall tensorflow-metal" in report


@pytest.mark.parametrize(
    ("tensorflow", "fault"),
    [("raise ImportError('no libcudart')", "ImportError: no libcudart"), ("import os; os._exit(132)", "exit code 132")],
)
def test_info_works_when_importing_tensorflow_does_not(tmp_path, tensorflow, fault):
    report = info_with(tmp_path, tensorflow)
    assert fault in report
    assert "devices unknown" in report

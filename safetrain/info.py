"""`safetrain info`. TensorFlow is questioned in another process, so that this works when importing it doesn't."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
import textwrap
from collections.abc import Iterator

import psutil

import safetrain
from safetrain import metal, packages
from safetrain.children import python_command
from safetrain.memory import format_size
from safetrain.memory.room import capacity, room, swap_total

_PROBE_SECONDS = 180
_MARK = "safetrain-probe:"
_FIGURES = {
    "Linux": "private memory, swapped or not (RssAnon + RssShmem + VmSwap; under gVisor, RSS)",
    "Darwin": "the physical footprint, as in Activity Monitor",
    "Windows": "the commit charge",
}


@dataclasses.dataclass(frozen=True)
class Probe:
    """The versions, the devices and any fault that importing TensorFlow showed."""

    version: str | None = None
    backend: str | None = None
    devices: list[str] = dataclasses.field(default_factory=list)
    fault: str | None = None
    tf_keras: str | None = None
    """Which Keras `tf.keras` is."""


def report() -> str:
    """Return the versions, the devices, the memory limits and what is known to be wrong with them."""
    probe = _probe_in_child()
    versions = {name: metal.installed_version(name) for name in ("tensorflow", "keras", "numpy", "psutil")}
    versions["tensorflow"] = probe.version or versions["tensorflow"]  # it may be tensorflow-cpu or tf-nightly
    if plugin := metal.installed_version("tensorflow-metal"):
        versions["tensorflow-metal"] = plugin
    rows = {
        "safetrain": safetrain.__version__,
        "python": f"{platform.python_version()} ({sys.executable})",
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}, {os.cpu_count()} cores",
        **{name: version or "not installed" for name, version in versions.items()},
        "tf.keras": probe.tf_keras or "unknown",
        "devices": ", ".join(probe.devices) or "unknown",
        **_memory_rows(),
    }
    problems = [
        textwrap.fill(problem, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        for problem in _problems(probe, versions["tensorflow"])
    ]
    table = [f"{name:<18}{value}" for name, value in rows.items()]
    return "\n".join([*table, "", "Known problems:" if problems else "No known problems.", *problems])


def _memory_rows() -> dict[str, str]:
    ram, allowed, tightest = psutil.virtual_memory().total, capacity(), room()
    return {
        "memory": f"{format_size(ram)} of RAM, {format_size(swap_total())} of swap",
        "container limit": format_size(allowed) if allowed < ram else "none",
        "room left": f"{format_size(tightest.left)}, set by {tightest.place}",
        "the guard counts": _FIGURES.get(platform.system(), "the resident set"),
    }


def _problems(probe: Probe, tensorflow: str | None) -> Iterator[str]:
    if fault := metal.broken_install() or probe.fault:
        yield fault
    if probe.backend not in (None, "tensorflow"):
        yield f"Keras uses its {probe.backend} backend, and safetrain needs TensorFlow's. Set KERAS_BACKEND=tensorflow."
    if tensorflow and metal.release(tensorflow) < (2, 18):
        yield f'TensorFlow {tensorflow} is older than safetrain supports: pip install "tensorflow>=2.18".'
    if tensorflow and (mismatch := packages.mismatch(tensorflow, metal.installed_version(packages.KERAS[1]))):
        yield mismatch
    if tensorflow and metal.release(tensorflow) == (2, 18):
        yield (
            "TensorFlow 2.18 keeps every model that model.fit has trained, even after clear_session(), and every "
            "generator given to Dataset.from_generator. Put each run of a sweep in safetrain.run_scope()."
        )
    apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    if apple_silicon and not metal.installed_version("tensorflow-metal"):
        yield 'This Mac\'s GPU is unused. It needs Python 3.12 or earlier, and: pip install "safetrain[metal]".'


def _probe_in_child() -> Probe:
    try:
        child = subprocess.run(
            python_command(__name__, "print_probe()"),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Probe(fault=f"`import tensorflow` did not finish in {_PROBE_SECONDS} seconds.")
    if _MARK in child.stdout:
        return Probe(**json.loads(child.stdout.partition(_MARK)[2].splitlines()[0]))
    last_words = child.stderr.strip().rpartition("\n")[2]
    return Probe(fault=f"Loading TensorFlow fails with exit code {child.returncode}. {last_words}".strip())


def print_probe() -> None:
    """Import TensorFlow, and print a `Probe` as JSON. A child process runs this."""
    import tensorflow as tf  # isort: skip
    import keras

    from safetrain._private import editions

    devices = []
    for device in tf.config.list_physical_devices():
        name = tf.config.experimental.get_device_details(device).get("device_name")
        devices.append(device.name.removeprefix("/physical_device:") + (f" ({name})" if name else ""))
    fault, edition = metal.wrong_results() if metal.active() else None, editions.of(tf.keras.Model)
    probe = Probe(tf.__version__, keras.backend.backend(), devices, fault, f"{edition}, {edition.keras.__version__}")
    print(_MARK + json.dumps(dataclasses.asdict(probe)))

import subprocess
import sys
import time

import psutil

from safetrain.memory.tree import ProcessTree


def test_an_older_stranger_that_names_the_job_as_its_parent_is_left_alone(monkeypatch):
    """Windows keeps an orphan's parent id, and gives that id to a new process."""
    sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
    with subprocess.Popen(sleep) as stranger:
        time.sleep(0.05)
        with subprocess.Popen(sleep) as job:
            real = psutil.Process.ppid
            monkeypatch.setattr(
                psutil.Process, "ppid", lambda each: job.pid if each.pid == stranger.pid else real(each)
            )
            ProcessTree(job.pid).kill()
        is_alive = stranger.poll() is None
        stranger.kill()
    assert is_alive

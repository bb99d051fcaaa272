import subprocess
import time

from gpu_check.figure import Figure


def run(rig):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    yield Figure("child", child.pid)
    (rig.output / "hanging").touch()
    time.sleep(600)

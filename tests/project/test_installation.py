"""The package works as a new user gets it: a wheel, in an empty environment, beside old pins."""

import re
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import free_port, wait_for
from tests.support.programs import ROOT
from tests.support.servers import Api, answers, fetch

_JOB = """
import time, google.protobuf, mfu_agent
print(google.protobuf.__version__, mfu_agent.__file__)
mfu_agent.init(flops_per_token=2e10, peak_tflops=1000)
for _ in range(5):
    time.sleep(0.05)
    mfu_agent.report_step(1000, 0.05)
"""
_SUMMARY = "finished: 5 steps, 5,000 tokens, 20,000 tokens/s, steady MFU 40.0%"


def install(processes, folder, *requirements, python=sys.executable):
    processes.start(python, "-m", "venv", "--without-pip", folder).finish()
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    processes.start(*pip, "install", "--quiet", "--no-compile", *requirements).finish(seconds=400)


def check_hook(processes, python):
    """The variable alone loads mfu_agent, as soon as a package called torch is imported."""
    (processes.folder / "torch.py").write_text("")
    ask = "print('mfu_agent' in sys.modules, end=' ')"
    code = f"import sys; {ask}; import torch; {ask}"
    for value, loaded in ((None, "False False"), (1, "False True")):
        said = processes.start(python, "-c", code, env={"MFU_AGENT_ATTACH": value}).finish()
        assert said.strip() == loaded
    (processes.folder / "torch.py").unlink()


def run_demo_and_job(processes, folder):
    address = f"127.0.0.1:{free_port()}"
    demo = processes.start(folder / "bin/mfu-agent", "demo", "--http", address, "--seconds", 300)
    api = Api(f"http://{address}")
    wait_for(lambda: answers(f"{api.url}/readyz"), what=lambda: demo.output)
    api.wait_for_run(lambda run: run["mfu"], "demo-simulated", simulated=True)
    assets = re.findall(r'(?:src|href)="(page/[^"]+)"', fetch(api.url))
    assert assets
    assert all(fetch(f"{api.url}/{asset}") for asset in assets)
    demo.terminate()
    demo.finish()
    job = processes.start(folder / "bin/python", "-c", _JOB)
    job.wait_for_output(_SUMMARY)
    assert str(folder) in job.output
    check_hook(processes, folder / "bin/python")
    return job.output


def test_the_wheel_has_all_the_source_and_the_hook_beside_it(processes, tmp_path):
    build = (sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    processes.start(*build).finish()
    wheel = zipfile.ZipFile(*tmp_path.glob("*.whl"))
    sources = {str(file.relative_to(ROOT)) for file in (ROOT / "mfu_agent").rglob("*.py")}
    assert {*sources, "mfu_agent.pth", "mfu_agent/profiles/page.css"} <= set(wheel.namelist())
    hook = ROOT / "mfu_agent/launch/startup/_mfu_agent_hook.py"
    assert wheel.read(hook.name) == hook.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["", "3.10", "3.13"])
def test_the_wheel_runs_the_demo_the_page_and_a_job_outside_the_checkout(
    processes, tmp_path, version
):
    python = ROOT / f".cache/python{version}/bin/python" if version else Path(sys.executable)
    assert python.exists(), "`make test-slow` installs this Python"
    build = (sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    processes.start(*build).finish()
    [wheel] = tmp_path.glob("*.whl")
    assert "mfu_agent/py.typed" in zipfile.ZipFile(wheel).namelist()
    install(processes, tmp_path / "venv", wheel, python=python)
    doctor = (tmp_path / "venv/bin/mfu-agent", "doctor")
    checks = processes.start(*doctor, env={"MFU_AGENT_PEAK_TFLOPS": 1}).finish()
    assert f"on Python {version}" in checks
    assert "py-spy can read" in checks
    run_demo_and_job(processes, tmp_path / "venv")


@pytest.mark.slow
def test_a_new_python_shows_a_bare_system_exit_at_the_end_of_a_container(processes, tmp_path):
    install(processes, tmp_path / "venv", ROOT, python=ROOT / ".cache/python3.13/bin/python")
    unshare = "unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"
    loop = "for _ in range(60): time.sleep(0.05); mfu_agent.report_step(1, 0.05)"
    for status, words in ((0, " finished: "), (3, "raised SystemExit(3)")):
        (tmp_path / "train.py").write_text(
            f"import time, mfu_agent\n{loop}\nraise SystemExit({status})"
        )
        job = processes.start(*unshare, tmp_path / "venv/bin/python", "-m", "train")
        assert words in job.finish(status)


@pytest.mark.parametrize(
    "version",
    ["4.24.4", *(pytest.param(one, marks=pytest.mark.slow) for one in ("5.29.5", "6.33.0"))],
)
def test_a_job_runs_on_an_older_protobuf(processes, tmp_path, version):
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile")
    processes.start(*pip, "--target", tmp_path / "old", f"protobuf=={version}").finish()
    job = processes.python(_JOB, {"PYTHONPATH": tmp_path / "old"})
    job.wait_for_output(_SUMMARY)
    assert version in job.output


@pytest.mark.slow
def test_the_oldest_requirements_work_from_a_git_url(processes, tmp_path):
    listed = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    oldest = [f"{name}~={version}.0" for name, version in re.findall(r'"(\S+)>=(\S+)"', listed[1])]
    install(processes, tmp_path / "venv", f"git+file://{ROOT}", *oldest)
    assert "4.24" in run_demo_and_job(processes, tmp_path / "venv")

"""Gives the launchers' daemons, which listen on every interface, a network of their own."""

import ctypes
import os
import subprocess

import pytest

from tests.launchers.slurm import Slurm
from tests.support.processes import Processes
from tests.support.programs import program

_CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="module", autouse=True)
def private_network():
    """Moves the tests' thread, and so all that it starts, to a network with loopback only."""
    libc, ip = ctypes.CDLL(None, use_errno=True), program("ip")
    with open("/proc/thread-self/ns/net") as usual:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"a network namespace needs root: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            # With 127.0.0.1 alone, getaddrinfo's AI_ADDRCONFIG takes the host to have no IPv4.
            subprocess.run([ip, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(usual.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def slurm_cluster(private_network, tmp_path_factory):
    daemons = Processes(tmp_path_factory.mktemp("slurm"))
    try:
        yield Slurm(daemons)
    finally:
        daemons.end_all()


@pytest.fixture
def slurm(slurm_cluster):
    yield slurm_cluster
    slurm_cluster.cancel_all()

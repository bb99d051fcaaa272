"""Finds the outside programs that tests use."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def program(*names):
    """The path of the first one installed. With none, the test skips, but fails in CI."""
    path = os.pathsep.join([str(ROOT / ".cache/programs/bin"), os.environ.get("PATH", "")])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    return missing(f"{names[0]} is not installed (.ci/install-programs installs it)")


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

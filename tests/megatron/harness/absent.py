"""Lets packages that only a GPU machine has be imported, as empty shells."""

import importlib.machinery
import sys
import types
from unittest.mock import MagicMock


class _Shell(types.ModuleType):
    __version__ = "3.5.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = MagicMock(name=f"{self.__name__}.{name}")
        value.__dataclass_fields__ = {}  # Megatron lists the fields of one Triton class
        setattr(self, name, value)
        return value


class _ShellFinder:
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Shell(spec.name)

    def exec_module(self, module):
        pass


def pretend_installed(*packages):
    sys.meta_path.insert(0, _ShellFinder(packages))

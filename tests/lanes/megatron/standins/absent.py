"""Megatron-Bridge imports every model that it knows, and with them packages that need a GPU or gigabytes.

Where the Bridge itself asks for one of those, it gets an empty shell. To all others it is missing.
"""

import sys
import types
import typing
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import typing_extensions

PACKAGES = {"datasets", "diffusers", "modelopt", "nvidia_resiliency_ext", "torchvision", "transformer_engine"}


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock()


class _Shell(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(
            self, name, _Anything(name, (), {}) if name[0].isupper() else _Callable(f"{self.__name__}.{name}")
        )
        return getattr(self, name)


class _Callable(_Shell):
    """A submodule, a function or a decorator."""

    def __call__(self, *arguments, **options):
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else self


class _Finder:
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        if name.partition(".")[0] in PACKAGES and frame.f_globals["__name__"].startswith("megatron.bridge"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Callable(spec.name)

    def exec_module(self, module):
        pass


def import_bridge():
    typing.override = (
        typing_extensions.override
    )  # it declares Python 3.12, and this is all that it needs of it
    sys.meta_path.append(_Finder())
    import megatron.bridge  # noqa: F401

    for name in [name for name, module in sys.modules.items() if type(module) is _Callable]:
        del sys.modules[name]

"""Libraries that only some options need. Unless their extra was asked for, no installer has checked them."""

from importlib import import_module

from packaging.version import Version

from changeover.errors import ChangeoverError, UnsupportedError, describe


def require(library: str, oldest: str, feature: str, remedy: str) -> None:
    needs = f"{feature} needs {library} {oldest} or later"
    try:
        installed = import_module(library).__version__
    except ImportError as error:
        raise ChangeoverError(f"{needs} ({describe(error)}). {remedy}") from None
    if Version(installed) < Version(oldest):
        raise UnsupportedError(f"{needs}, and {installed} is installed. {remedy}")

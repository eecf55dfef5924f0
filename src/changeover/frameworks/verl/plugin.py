"""The entry point that verl imports in each of its processes.

verl hides an entry point's errors, so this one does nothing that can fail: it only puts two calls of ours in
front of verl's, which do no more than read one setting unless the job has asked for changeover. No
checkpoint engine is registered. So if a job asks and these calls aren't reached, verl itself stops, with
"Checkpoint engine changeover not registered".
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from changeover.frameworks.verl import private, releases


def _validate(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    if private.asks(config):
        from changeover.frameworks.verl.settings import announce

        announce(config)
    return stock(config, *args, **kwargs)


def _start(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not private.asks(trainer.config):
        return stock(trainer, *args, **kwargs)
    from changeover.frameworks.verl.driver import taken_over

    with taken_over(trainer):
        return stock(trainer, *args, **kwargs)


def _wrap(module: ModuleType, path: str, around: Callable[..., Any]) -> None:
    owner, _, name = path.rpartition(".")
    holder = getattr(module, owner, None) if owner else module
    if (stock := getattr(holder, name, None)) is not None:

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(stock, *args, **kwargs)

        setattr(holder, name, wrapped)


class _AfterImport:
    """Most of verl's processes never import the trainer, and mustn't be made to."""

    def __init__(self, module: str, path: str, around: Callable[..., Any]) -> None:
        self._module, self._looking = module, False
        self._wrap = functools.partial(_wrap, path=path, around=around)
        if module in sys.modules:
            self._wrap(sys.modules[module])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                self._wrap(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


_AfterImport(*releases.VALIDATE, _validate)
_AfterImport(*releases.START, _start)

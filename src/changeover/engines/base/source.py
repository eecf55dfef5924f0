"""Which names a package defines, read from its source.

Nothing is imported, so it takes seconds, needs none of the package's dependencies, and works on a wheel. It
also sees the attributes that only instances have.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources.abc import Traversable
from importlib.util import resolve_name
from typing import NamedTuple

_SPELLING = re.compile(r"(?P<module>[\w.]+):(?P<path>[\w.]+)(?:\((?P<parameters>[\w, ]*)\))?")
_MAX_HOPS = 16
"""Of imports and base classes, which may form a cycle."""


class Spelling(NamedTuple):
    """`package.module:Class.attribute`, or `package.module:function(parameter, another)`."""

    module: str
    path: list[str]
    parameters: list[str]

    @classmethod
    def parse(cls, text: str) -> "Spelling":
        if (found := _SPELLING.fullmatch(text)) is None:
            raise ValueError(f"{text!r} isn't of the form module:name")
        return cls(found["module"], found["path"].split("."), re.findall(r"\w+", found["parameters"] or ""))


@dataclass(frozen=True)
class _Definition:
    """All that is kept of a statement, since an engine's process holds these for good."""

    module: str
    parameters: frozenset[str] = frozenset()
    members: Mapping[str, "_Definition | _Import"] = field(default_factory=dict)
    bases: tuple[str, ...] = ()


class _Import(NamedTuple):
    module: str
    name: str


class Source:
    def __init__(self, root: Traversable) -> None:
        """`root` is the folder, or the wheel, that holds the package's folder."""
        self._root = root
        self._globals = cache(self._read)

    def defines(self, text: str) -> bool:
        spelling = Spelling.parse(text)
        found = self._followed(_Import(spelling.module, spelling.path[0]))
        for name in spelling.path[1:]:
            found = found and self._member(found, name)
        return found is not None and found.parameters.issuperset(spelling.parameters)

    def _read(self, module: str) -> dict[str, _Definition | _Import]:
        stem = module.replace(".", "/")
        for name, package in ((f"{stem}/__init__.py", module), (f"{stem}.py", module.rpartition(".")[0])):
            if (file := self._root.joinpath(name)).is_file():
                return dict(_bindings(ast.parse(file.read_bytes()).body, module, package))
        return {}

    def _followed(self, found: _Definition | _Import | None) -> _Definition | None:
        for _ in range(_MAX_HOPS):
            if not isinstance(found, _Import):
                return found
            found = self._globals(found.module).get(found.name)
        return None

    def _member(self, owner: _Definition, name: str, hops: int = 0) -> _Definition | None:
        if name in owner.members:
            return self._followed(owner.members[name])
        for base in owner.bases if hops < _MAX_HOPS else ():
            parent = self._followed(_Import(owner.module, base))
            if parent and (found := self._member(parent, name, hops + 1)):
                return found
        return None


def _bindings(body: list[ast.stmt], module: str, package: str) -> Iterator[tuple[str, _Definition | _Import]]:
    plain = _Definition(module)
    for node in body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                parameters = (one.arg for one in (*node.args.args, *node.args.kwonlyargs))
                yield node.name, _Definition(module, frozenset(parameters))
            case ast.ClassDef():
                members = dict.fromkeys(_assigned_to_self(node), plain) | dict(
                    _bindings(node.body, module, package)
                )
                bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
                names = tuple(base.id for base in bases if isinstance(base, ast.Name))
                yield node.name, _Definition(module, members=members, bases=names)
            case ast.Assign() | ast.AnnAssign():
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    yield from ((name.id, plain) for name in ast.walk(target) if isinstance(name, ast.Name))
            case ast.ImportFrom():
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((one.asname or one.name, _Import(origin, one.name)) for one in node.names)
            case ast.If() | ast.Try():
                yield from _bindings([*node.orelse, *node.body], module, package)


def _assigned_to_self(owner: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(owner):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name

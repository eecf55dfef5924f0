"""Which names a package defines, read from its source.

Nothing is imported, so it takes seconds, needs none of the package's dependencies, and works on a wheel. It
also sees the attributes that only instances have.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources.abc import Traversable
from importlib.util import resolve_name
from typing import NamedTuple

_SPELLING = re.compile(r"(?P<module>[\w.]+):(?P<path>[\w.]+)(?:\((?P<parameters>[\w, ]*)\))?")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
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


class _Definition(NamedTuple):
    module: str
    node: ast.AST


class Source:
    def __init__(self, root: Traversable) -> None:
        """`root` is the folder, or the wheel, that holds the package's folder."""
        self._root = root
        self._names = cache(self._read)

    def defines(self, text: str) -> bool:
        spelling = Spelling.parse(text)
        found = self._global(spelling.module, spelling.path[0])
        for name in spelling.path[1:]:
            found = found and self._member(found, name)
        if found is None or not spelling.parameters:
            return found is not None
        if not isinstance(found.node, _FUNCTIONS):
            return False
        arguments = found.node.args
        return {one.arg for one in (*arguments.args, *arguments.kwonlyargs)}.issuperset(spelling.parameters)

    def _read(self, module: str) -> dict[str, ast.AST | tuple[str, str]]:
        """Each global's statement, or the module and name that it is imported from."""
        stem = module.replace(".", "/")
        for name, package in ((f"{stem}/__init__.py", module), (f"{stem}.py", module.rpartition(".")[0])):
            if (file := self._root.joinpath(name)).is_file():
                return dict(_bindings(ast.parse(file.read_bytes()).body, package))
        return {}

    def _global(self, module: str, name: str) -> _Definition | None:
        for _ in range(_MAX_HOPS):
            found = self._names(module).get(name)
            if not isinstance(found, tuple):
                return found and _Definition(module, found)
            module, name = found
        return None

    def _member(self, owner: _Definition, name: str, hops: int = 0) -> _Definition | None:
        if not isinstance(owner.node, ast.ClassDef) or hops > _MAX_HOPS:
            return None
        if isinstance(own := dict(_bindings(owner.node.body, "")).get(name), ast.AST):
            return _Definition(owner.module, own)
        for node in ast.walk(owner.node):
            match node:
                case ast.Attribute(ast.Name("self"), attribute, ast.Store()) if attribute == name:
                    return _Definition(owner.module, node)
        for base in owner.node.bases:
            match base:
                case ast.Name(parent) | ast.Subscript(ast.Name(parent)):
                    inherited = self._global(owner.module, parent)
                    if inherited and (found := self._member(inherited, name, hops + 1)):
                        return found
        return None


def _bindings(body: list[ast.stmt], package: str) -> Iterator[tuple[str, ast.AST | tuple[str, str]]]:
    for node in body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.Assign() | ast.AnnAssign():
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))
            case ast.ImportFrom():
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((alias.asname or alias.name, (origin, alias.name)) for alias in node.names)
            case ast.If() | ast.Try():
                yield from _bindings([*node.orelse, *node.body], package)

"""The names that changeover needs inside another project, and whether a release has them.

A release is judged by what its source defines, and not by its number. So one that is newer than any tested
runs if everything is there, and a project's own import errors reach the user as they are.
"""

import os
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata, util
from pathlib import Path
from typing import Any

from packaging.version import Version

from changeover.engines.base.source import Source, Spelling
from changeover.errors import UnsupportedError, some

UNCHECKED = "CHANGEOVER_UNCHECKED_ENGINE"


@dataclass(frozen=True)
class Release:
    version: Version
    source: Source


@dataclass(frozen=True, eq=False)
class Hook:
    """One thing that we need, under each name that releases give it. It is true if this release has it."""

    hooks: "Hooks"
    spellings: tuple[str, ...]
    since: str | None
    until: str | None
    feature: str | None

    def spelling_in(self, release: Release) -> str | None:
        return next(filter(release.source.defines, self.spellings), None)

    def __bool__(self) -> bool:
        return self._found is not None

    @property
    def name(self) -> str:
        """With dots only."""
        return ".".join([self._spelling.module, *self._spelling.path])

    def get(self) -> Any:
        """Import it."""
        return pkgutil.resolve_name(f"{self._spelling.module}:{'.'.join(self._spelling.path)}")

    def of(self, instance: object) -> Any:
        """The attribute of an instance of the class that it belongs to."""
        return getattr(instance, self._spelling.path[-1])

    def set(self, instance: object, value: object) -> None:
        setattr(instance, self._spelling.path[-1], value)

    def is_due_in(self, release: Release) -> bool:
        number = release.version
        return not (self.since and number < Version(self.since)) and not (
            self.until and number.release >= Version(self.until).release
        )

    @cached_property
    def _found(self) -> Spelling | None:
        text = self.spelling_in(self.hooks.installed)
        return None if text is None else Spelling.parse(text)

    @property
    def _spelling(self) -> Spelling:
        if self._found is None:
            raise UnsupportedError(self.hooks.lacks(self.hooks.installed, [self], self.feature))
        return self._found


class Hooks:
    def __init__(self, package: str, title: str, *, oldest: str, newest: str) -> None:
        """`oldest` and `newest` are the ends of the range that has been tested."""
        self.package, self.title, self.oldest, self.newest = package, title, oldest, newest
        self._all: list[Hook] = []
        self.misfit = cache(self._misfit)

    def need(
        self, *spellings: str, since: str | None = None, until: str | None = None, feature: str | None = None
    ) -> Hook:
        """Any one of the spellings will do, and the first that a release has is used.

        Releases before `since`, or from `until` on, may lack it, and the code that uses it asks first. Others
        may not, or a rename would silently skip a step. If it serves a `feature`, only that needs it.
        """
        self._all.append(Hook(self, spellings, since, until, feature))
        return self._all[-1]

    def members(
        self, owner: str, names: str, *, since: str | None = None, feature: str | None = None
    ) -> None:
        """Several names in one module or class, which no release spells differently."""
        for name in names.split():
            self.need(f"{owner}{'.' if ':' in owner else ':'}{name}", since=since, feature=feature)

    @cached_property
    def installed(self) -> Release:
        """The one that this process would import."""
        spec = util.find_spec(self.package)
        if spec is None or not spec.submodule_search_locations:
            raise ModuleNotFoundError(f"No module named {self.package!r}", name=self.package)
        root = Path(next(iter(spec.submodule_search_locations))).parent
        return Release(Version(metadata.version(self.package)), Source(root))

    def require(self, feature: str | None = None) -> None:
        """Raise unless the installed release has all that changeover needs, or all that a feature needs."""
        if reason := self.misfit(feature):
            raise UnsupportedError(reason)

    def problems(self, release: Release) -> Iterator[str]:
        """What doesn't work with a release: everything, or else each feature."""
        for feature in dict.fromkeys([None, *(hook.feature for hook in self._all)]):
            if reason := self._problem(release, feature):
                yield reason

    def warning(self, release: Release) -> str | None:
        if release.version.release <= Version(self.newest).release or _unchecked():
            return None
        return (
            f"{self.title} {release.version} is newer than {self.newest}, the newest that changeover has "
            f"been tested with. It has every hook, so it is used. Set {UNCHECKED}=1 to silence this."
        )

    def lacks(self, release: Release, hooks: list[Hook], feature: str | None) -> str:
        names = some([hook.spellings[0].replace(":", ".") for hook in hooks], most=20)
        return (
            f"{self.title} {release.version} has no {names}, which changeover needs"
            f"{f' for {feature}' if feature else ''}. {self.remedy}"
        )

    @property
    def remedy(self) -> str:
        return (
            f"Install a release of {self.title} from {self.oldest} to {self.newest}, or a newer changeover."
        )

    def _misfit(self, feature: str | None = None) -> str | None:
        return self._problem(self.installed, feature)

    def _problem(self, release: Release, feature: str | None) -> str | None:
        number = release.version.release
        if feature is None and number < Version(self.oldest).release and not _unchecked():
            return (
                f"{self.title} {release.version} is older than {self.oldest}, the oldest that changeover "
                f"supports. Upgrade it, or set {UNCHECKED}=1 where it runs to try this one."
            )
        missing = [
            hook
            for hook in self._all
            if hook.feature == feature and hook.is_due_in(release) and hook.spelling_in(release) is None
        ]
        return self.lacks(release, missing, feature) if missing else None


def _unchecked() -> bool:
    return os.environ.get(UNCHECKED) == "1"

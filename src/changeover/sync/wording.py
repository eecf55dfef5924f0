"""Make an error's remedies name the call that the user made, and drop those that the user can't follow."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from changeover.errors import ChangeoverError

TIMEOUT = "connect(timeout=...)"
ROLLOUT_TIMEOUT = "link.rollout(timeout=...)"
_SETTING = re.compile(r"\b(?:Sender|Receiver|connect)\((\w+)=([^()]*)\)")
_OF_LINKS = {
    "leave out route=": "leave out connect(route=...)",
    'the trainer route="staged"': 'connect(route="staged")',
    "raise timeout=": f"raise {TIMEOUT}",
    "call receive() on every engine rank with this address, check receivers= and replica_size=": (
        "see the engines' logs"
    ),
    " and call receive() on every rank": "",
    " and that receivers= counts every engine rank": "",
    ", with the same address": "",
    "call receive()": "join the sync",
    "receive()": "the sync",
}
_OF_PROGRAMS = {
    **dict.fromkeys(("send()", "link.sync()"), "the sync"),
    "call the sync": "join the sync",
    ", parts by sending a mapping of views": "",
}


def reword(error: ChangeoverError, settings: Mapping[str, str], phrases: Mapping[str, str]) -> None:
    """`settings` spells each of `connect`'s that the user can change, with {} for its value. A remedy that
    needs any other is dropped, from the "; " or ", or " that begins it."""
    error.reword({**_OF_LINKS, **phrases})
    for found in _SETTING.finditer(str(error)):
        if found[1] not in settings:
            clause = rf"(?:; |, or )(?:(?!; |, or ).)*{re.escape(found[0])}(?:(?!; |, or |, and | \(|\. ).)*"
            error.reword(dict.fromkeys(re.findall(clause, str(error)), ""))
    text = _SETTING.sub(lambda found: settings.get(found[1], "{1}").format(found[2], found[0]), str(error))
    error.reword({str(error): text})


@contextmanager
def worded(settings: Mapping[str, str], phrases: Mapping[str, str] | None = None) -> Iterator[None]:
    """Around a program that makes the calls for its user. It also decorates a function."""
    try:
        yield
    except ChangeoverError as error:
        reword(error, settings, {**_OF_PROGRAMS, **(phrases or {})})
        raise

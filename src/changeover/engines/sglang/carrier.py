"""How commands and answers travel inside SGLang's own requests. This needs no SGLang."""

from typing import Any

from changeover.engines.base.messages import Answer, decode_answers, encode

MARK = "changeover:"
"""Begins the `action` of a /weights_checker request, or the `method` of an RPC, that carries a command.

Those two reach every scheduler without waiting for requests in flight, and are harmless to an engine that
lacks the plugin. The routes for updates are neither, and /plugin_weight_update is one of them.
"""
_SEPARATOR = " | "
"""What the front end puts between the messages of data-parallel copies."""


def command_in(request: Any) -> str | None:
    text = str(getattr(request, "action", None) or getattr(request, "method", ""))
    return text.removeprefix(MARK) if text.startswith(MARK) else None


def to_message(answers: list[Answer]) -> str:
    """JSON in which the separator can't occur."""
    return encode(answers).replace("|", "\\u007c")


def from_message(message: object) -> list[Answer] | None:
    """Each rank's answer. None if something other than the plugin has answered."""
    by_rank: dict[int, Answer] = {}
    for part in message.split(_SEPARATOR) if isinstance(message, str) else [None]:
        if (answers := decode_answers(part)) is None:
            return None
        # An error that isn't one rank's comes as rank 0's, from whichever copy had it.
        by_rank |= {one.rank: one for one in answers if one.error or one.rank not in by_rank}
    return [by_rank[rank] for rank in sorted(by_rank)]

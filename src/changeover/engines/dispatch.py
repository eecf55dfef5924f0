"""From whatever a user calls an engine to the client that a link drives."""

import re
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, get_args

from changeover.arguments import patterns, place_of_copy
from changeover.engines.base.client import Channel, EngineClient
from changeover.engines.base.messages import LORA_NAME, InFlight, LinkConfig
from changeover.engines.base.replicas import Replicas
from changeover.engines.local import LocalEngine
from changeover.engines.supported import ENGINES
from changeover.errors import ChangeoverError, UnsupportedError

if TYPE_CHECKING:
    from types import ModuleType


def adapt(
    engine: object,
    *,
    timeout: float = 60,
    in_flight: InFlight = "drain",
    keep_cache: bool = False,
    frozen: str | Iterable[str] = (),
    atomic: object = False,
    adapter: object = None,
) -> EngineClient | Replicas:
    """`engine` is an engine's own object, its server's URL, or a list of those, which are replicas."""
    if in_flight not in get_args(InFlight):
        raise ChangeoverError(f'in_flight is {in_flight!r:.80}. Give "drain", "abort" or "keep".')
    if not isinstance(keep_cache, bool):
        raise ChangeoverError(f"keep_cache is {keep_cache!r:.80}. Give True or False.")
    if adapter is not None and not (isinstance(adapter, str) and re.fullmatch(LORA_NAME, adapter)):
        raise ChangeoverError(
            f"adapter is {adapter!r:.80}. Give a name of up to 128 ASCII letters, digits, dots, hyphens and "
            "underscores."
        )
    if adapter and (atomic or frozen):
        raise ChangeoverError(
            "An adapter is always loaded whole or not at all, and its base is always kept. Leave out atomic= "
            "and frozen=."
        )
    config = LinkConfig(
        in_flight=in_flight,
        keep_cache=keep_cache,
        frozen=patterns("frozen", frozen),
        atomic=place_of_copy("atomic", atomic),
        lora=adapter or "",
    )
    given = list(engine) if isinstance(engine, list | tuple) else [engine]
    if not given:
        raise ChangeoverError("The list of engines is empty. Pass None on a rank that holds no engine.")
    identities = [_url(one) if isinstance(one, str) else id(one) for one in given]
    if len(set(identities)) < len(given):
        raise ChangeoverError("An engine is in the list twice. Give each replica once.")
    engines = [EngineClient(channel_to(one, timeout), config) for one in given]
    return engines[0] if len(engines) == 1 else Replicas(engines)


def _url(text: str) -> str:
    from changeover.engines.base.http import Server

    return Server(text).url


def _client(package: str) -> "ModuleType":
    return import_module(f"changeover.engines.{package}.client")


def channel_to(engine: object, timeout: float = 60) -> Channel:
    if isinstance(engine, str):
        return _server_channel(engine, timeout)
    if isinstance(engine, LocalEngine):
        return engine._channel
    if isinstance(engine, Channel):  # from a framework that has its own way to its engines
        return engine
    makers = {kind.__module__.partition(".")[0] for kind in type(engine).__mro__}
    for package in makers.intersection(ENGINES):
        if (channel := _client(package).for_object(engine)) is not None:
            return channel
    raise UnsupportedError(
        f"connect can't drive a {type(engine).__module__}.{type(engine).__qualname__}. Pass an "
        "sglang.Engine, a vllm.LLM, the URL of either's server or a changeover.LocalEngine; or use Sender "
        "here and a Receiver in each engine process."
    )


def _server_channel(url: str, timeout: float) -> Channel:
    from changeover.engines.base.http import Server

    server = Server(url)
    try:
        for package in ENGINES:
            if (channel := _client(package).for_server(server, timeout)) is not None:
                return channel
    finally:
        server.close()
    raise UnsupportedError(
        f"The server at {server.url} is neither SGLang nor vLLM. Give the address of each engine itself, "
        "not of a router in front of them."
    )

"""The engines that are other projects, by their packages' names. It loads without them, and without torch."""

from changeover.engines.sglang.releases import HOOKS as SGLANG
from changeover.engines.vllm.releases import HOOKS as VLLM

ENGINES = {hooks.package: hooks for hooks in (SGLANG, VLLM)}
"""Each has a module `changeover.engines.<package>.client`, which loads without that package, with:

    for_object(engine: object) -> Channel | None    given an instance of one of the package's classes
    for_server(server: Server, seconds: float) -> Channel | None    None if it is of another kind
"""

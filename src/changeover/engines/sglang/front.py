"""The plugin's part in SGLang's front end, the tokenizer manager."""

from typing import Any

from changeover.engines.base.messages import decode_command
from changeover.engines.sglang import releases
from changeover.engines.sglang.carrier import command_in, from_message
from changeover.errors import ChangeoverError


def announce(front: Any, text: str, message: str) -> None:
    """The front end keeps a version of its own, which must follow a sync that has committed."""
    answers = from_message(message)
    whole = answers and not any(one.error or one.untraced for one in answers)
    if not (answers and whole) or (command := decode_command(text)).verb not in (
        "receive",
        "apply",
        "rollback",
    ):
        return
    if name := command.config.lora:
        # Pinned here, since the front end would load an adapter that it has evicted from a file.
        if name not in front.lora_registry.get_all_adapters():
            front.lora_registry._register_adapter(releases.lora_reference(name, pinned=True))
    else:
        front._update_weight_version_if_provided(str(answers[0].version))
        # As after SGLang's own updates, in the releases that have this cache.
        getattr(getattr(front, "mm_processor", None), "clear_preprocess_cache", tuple)()


async def carrying(original: Any, front: Any, obj: Any, *arguments: Any, **options: Any) -> Any:
    result = await original(front, obj, *arguments, **options)
    if (text := command_in(obj)) is not None:
        announce(front, text, result[1])
    return result


async def raising(route: str, original: Any, front: Any, obj: Any, request: Any = None) -> None:
    """Do what a route for memory does, without discarding the schedulers' errors."""
    front.auto_create_handle_loop()
    for output in await getattr(front, f"{route}_communicator")(obj):
        if error := releases.error_in(output):
            raise ChangeoverError(error)

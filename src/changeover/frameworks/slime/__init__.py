"""slime. One flag gives its Megatron actor our updater:

--custom-megatron-init-path changeover.frameworks.slime.install
"""

from typing import Any


def install(args: Any) -> None:
    """slime calls this in each training process. An error here ends the job."""
    from changeover.frameworks.slime.updater import take_over  # `doctor` imports this folder without torch

    take_over(args)

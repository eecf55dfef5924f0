"""`--engine local`."""

import torch

import changeover
from changeover.cli.grpo.job import Job


class Generator:
    def __init__(self, job: Job, device: torch.device, dtype: torch.dtype) -> None:
        self.engine = changeover.LocalEngine(
            job.model,
            tp=job.tp,
            device=device.type,
            dtype=dtype,
            trust_remote_code=job.trust_remote_code,
            timeout=job.timeout,
        )
        self.generate, self.close = self.engine.generate, self.engine.close

    def make_room(self) -> None:
        """Its KV cache takes no memory yet."""

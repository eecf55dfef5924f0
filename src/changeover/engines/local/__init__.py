"""transformers as an inference engine, in processes of its own."""

from changeover.engines.local.engine import LocalEngine
from changeover.engines.local.messages import Completion

__all__ = ["Completion", "LocalEngine"]

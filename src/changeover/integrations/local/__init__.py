"""transformers as an inference engine, in processes of its own."""

from changeover.integrations.local.engine import LocalEngine
from changeover.integrations.local.messages import Completion

__all__ = ["Completion", "LocalEngine"]

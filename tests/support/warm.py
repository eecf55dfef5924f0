"""The fork server imports this last. It does once what every rank would otherwise do for itself."""

import atexit
import gc

import pytest  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("mixtral")  # compiles the patterns of every model
gc.freeze()  # or a rank's first collection would write to, and so copy, every page that it inherited
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks

"""Lets slime's actor start on a CPU. Nothing here touches how it sleeps, keeps weights or updates them."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

ABSENT = ("sglang", "sglang_router", "wandb", "megatron.training", "triton", "deep_gemm")
"""slime imports these. What runs here calls them only to keep its arguments and its tokenizer."""


class _Absent:
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        wanted = any(name == one or name.startswith(f"{one}.") for one in ABSENT)
        asked = frame.f_globals["__name__"].startswith("slime.")
        return ModuleSpec(name, self, is_package=True) if wanted and asked else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


class MemorySaver:
    """While it is paused, the model's own parameters are NaN."""

    parameters, _kept = (), ()
    disable = staticmethod(contextlib.nullcontext)

    def pause(self):
        self._kept = [parameter.detach().clone() for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.data.fill_(torch.nan)

    def resume(self):
        for parameter, kept in zip(self.parameters, self._kept, strict=True):
            parameter.data.copy_(kept)


def let_slime_be_imported():
    for name in [name for name in sys.modules if name.startswith("megatron.training")]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Absent())


def let_slime_train():
    """Its "accelerator" is the host, and that one's backend is gloo, so slime destroys gloo's groups."""
    import tests.lanes.megatron.standins.cpu  # noqa: F401

    let_slime_be_imported()
    saver = MemorySaver()
    sys.modules["torch_memory_saver"] = SimpleNamespace(torch_memory_saver=saver)
    from slime.utils import accelerator
    from slime.utils.accelerator.torch_accelerator import TorchAccelerator

    class Host(TorchAccelerator):
        name, device_type, communication_backend_name = "host", "cpu", "gloo"
        module = MagicMock(mem_get_info=lambda device: (1 << 36, 1 << 36), current_device=lambda: 0)

        def _module(self):
            return self.module

        def resolve_visible_device_id(self, number):
            return 0

    accelerator.register_accelerator("host", Host, priority=1000, communication_backends=("gloo",))
    empty_like = torch.empty_like
    torch.empty_like = lambda *given, pin_memory=False, **more: empty_like(*given, **more)
    torch._C._host_emptyCache = lambda: None
    from slime.backends.megatron_utils import initialize

    initialize.np = SimpleNamespace(__version__="1.", random=initialize.np.random)  # it insists on NumPy 1
    initialize.init_num_microbatches_calculator = MagicMock()  # whose arguments differ in slime's Megatron
    return saver

"""The SGLang lane's server, for the release that slime pins."""

import runpy
from importlib import import_module

import_module("transformers.modeling_utils")  # it must look for torchvision before SGLang imports a stand-in
Checker = import_module("sglang.srt.utils.weight_checker").WeightChecker
stock = Checker._snapshot


def snapshot(self):
    """It takes `.cpu()` for a copy, so on a CPU it would compare the weights with themselves."""
    stock(self)
    self._snapshot_tensors = {name: tensor.clone() for name, tensor in self._snapshot_tensors.items()}


Checker._snapshot = snapshot
runpy.run_module("tests.lanes.sglang.serve", run_name="__main__")

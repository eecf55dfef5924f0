"""With this folder on the path, `changeover doctor`'s ranks build TransformerEngine's own modules on a CPU.

Its Python is real, and its compiled half is a mock. So the layers hold their weights as on a GPU, and can't
compute. Adam's kernel moves each weight by the learning rate.
"""

import enum
import importlib.util
import os
import sys
from unittest.mock import MagicMock, patch

TYPES = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
NEED_PACKAGES = "triton.cross_entropy triton.grouped_dbias_dscales triton.mhc triton.pad triton.permutation"


def adam(chunk, overflow, tensors, lr, *settings):
    for gradient, weight in zip(*tensors[:2], strict=True):
        weight.data.sub_(lr * gradient.sign())


def norm(chunk, overflow, tensors, *settings):
    return sum(tensor.square().sum() for tensor in tensors[0]).sqrt().view(1), None


def import_without_libraries():
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    compiled = sys.modules["transformer_engine_torch"] = MagicMock(
        multi_tensor_adam=adam, multi_tensor_l2norm=norm
    )
    compiled.DType = enum.IntEnum("DType", [f"k{name}" for name in TYPES.split()])
    compiled.NVTE_Fused_Attn_Backend = enum.IntEnum(
        "Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"
    )
    compiled.get_cudnn_version.return_value = 92000
    for name in (*NEED_PACKAGES.split(), "triton", "onnx_extensions"):
        sys.modules[f"transformer_engine.pytorch.{name}"] = MagicMock()
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    package.common = importlib.import_module("transformer_engine.common")
    package.common.load_framework_extension = lambda framework: None
    spec.loader.exec_module(package)
    importlib.import_module("transformer_engine.pytorch")


def stand_in():
    import_without_libraries()
    from transformer_engine.pytorch.module.base import TransformerEngineBaseModule as Base

    from tests.lanes.megatron.standins.cpu import OnHost

    Base.__init__ = patch("torch.cuda.is_available", lambda: True)(Base.__init__)
    OnHost().__enter__()


if "changeover.cli.ranks" in sys.orig_argv:
    stand_in()

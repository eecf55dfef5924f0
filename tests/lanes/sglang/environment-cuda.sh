# Source this, from the repository's root, to run SGLang on a GPU without sglang-kernel and FlashInfer.
# Its operators then use their plain-torch forms. The memory saver is the real one.
export PYTHONPATH="$PWD/tests/lanes/sglang/standins:$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}"
export STANDINS_ABSENT=sgl_kernel SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_IS_FLASHINFER_AVAILABLE=0
export SGLANG_FORCE_FUSED_OP_BACKEND=torch TORCHDYNAMO_DISABLE=1
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo HF_HUB_DISABLE_TELEMETRY=1
export SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python  # the compiled one is built for another torch

# Source this, from the repository's root, to run SGLang on a CPU with no compiled kernels and only loopback.
export PYTHONPATH="$PWD/tests/lanes/sglang/standins:$PWD/tests/lanes/sglang/standins/cpu:$PWD${PYTHONPATH:+:$PYTHONPATH}"
export SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export SGLANG_CPU_OMP_THREADS_BIND='0|1' OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 HF_HUB_DISABLE_TELEMETRY=1
export TQDM_DISABLE=1
export PYTHONWARNINGS=ignore::UserWarning
unset PYTHONDONTWRITEBYTECODE  # the lane installs without compiling, and every process imports thousands of modules
export SGLANG_NCCL_SO_PATH=/dev/null  # or it would use the NCCL that comes with a CUDA build of torch

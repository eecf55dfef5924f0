# Source this, from the repository's root, to run vLLM on a CPU with no compiled kernels and only loopback.
export PYTHONPATH="$PWD/tests/lanes/vllm/standins:$PWD${PYTHONPATH:+:$PYTHONPATH}"
unset PYTHONDONTWRITEBYTECODE # or every process would compile torch and vLLM again

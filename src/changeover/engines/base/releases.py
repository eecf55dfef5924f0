"""The releases of other projects that the integrations have been checked against."""

CHECKED = {
    "sglang": ("0.5.23",),
    "vllm": ("0.33.0",),
}
TRAINERS = {
    "verl": ("0.9.1",),
    "megatron-core": ("0.19.2",),
    "megatron-bridge": ("0.6.2",),
    "transformer-engine": ("2.21.0",),
}

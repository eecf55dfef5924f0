"""The releases of other projects that the integrations have been checked against."""

CHECKED = {
    "sglang": ("0.5.23",),
    "vllm": ("0.33.0",),
}

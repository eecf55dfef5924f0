"""Stock vLLM, through its plugin entry point.

    trainer         engine core             each worker
    client ───────▶ gate ─────────────────▶ rank ──▶ host ──▶ weights ──▶ layer ──▶ snapshot
                    (requests in flight)     ├─▶ pool (what outlasts a sleep)
                                             └─▶ backend (vLLM's own weight-transfer calls)

Only `private` names vLLM's internals. Nothing acts on an engine until the first command reaches it.
"""

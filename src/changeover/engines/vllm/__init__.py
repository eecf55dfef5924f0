"""Stock vLLM, through its plugin entry point.

    trainer         engine core                     each worker
    client ───────▶ plugin ──▶ core ──────────────▶ worker ──▶ adapter ──▶ weights ──▶ layer ──▶ snapshot
                                ├─▶ scheduler                   └─▶ pool (sleep, and what outlasts it)
                                └─▶ backend (vLLM's own weight-transfer calls)

`releases` lists every name of vLLM's that these rely on, and has what differs between its releases. Nothing
acts on an engine until the first command reaches it.
"""

"""What every engine shares. Nothing here imports an engine.

    trainer rank                    the engine's scheduler             each engine rank
    EngineClient ── Command ──▶     Gate, with its Admission ──▶       Rank, with its Guard
                 ◀── Answers ──                              ◀──

An engine supplies one interface for each column: a `Channel` (client.py), a `Scheduler` (admission.py) and an
`EngineAdapter` (adapter.py). If it is another project's, it lists what it needs in `Hooks` (hooks.py).
"""

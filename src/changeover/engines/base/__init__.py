"""What all engines that are other projects' programs have in common.

    trainer rank                                             each engine rank
    EngineClient ── Command ──▶ Channel (one per engine) ──▶ Rank: a Guard, a Receiver, and a Host
                 ◀── Answers ──                          ◀──

An integration supplies the Channel and the Host, and nothing here imports an engine.
"""

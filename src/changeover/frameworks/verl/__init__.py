"""Unmodified verl, for a job that sets `checkpoint_engine.backend=changeover`.

    launcher     plugin ── settings: refuse what can't work, before Ray starts
    driver       plugin ── driver.Manager, in place of verl's manager of checkpoint engines
    each worker  worker.Worker: a link for each Manager, and offload.Parts for each model

verl still decides when anything moves. Only `private` touches its objects.
"""

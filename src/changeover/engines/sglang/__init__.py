"""Stock SGLang, through its plugin entry point.

    trainer      front end      each scheduler
    client ────▶ front ───────▶ intake ──▶ scheduler (requests in flight)
                                   ├─────▶ adapter ──▶ weights
                                   └─────▶ stock (SGLang's own routes)

`releases` lists every name that these rely on, and holds all that differs between releases.
"""

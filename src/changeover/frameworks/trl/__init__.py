"""Stock TRL, through a subclass of its trainer.

`trainer` has `wrap_trl` and the link's life. `private` has every name of TRL's that they rely on.
"""

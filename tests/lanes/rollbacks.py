"""The same atomic syncs, rollbacks and deltas for any live engine that started on version 0's files."""

import torch

import changeover


def check_rollbacks(engine, model_of, observe, atomic=True, device="cpu"):
    """`observe()` is what the engine answers or holds. Before the first sync that owes nothing to us."""
    fresh, model = observe(), model_of(0).to(device)

    def sync(version):
        model.load_state_dict(model_of(version).state_dict())
        report = link.sync(version=version)
        phases = ", ".join(f"{phase.name} {phase.seconds * 1e3:.0f} ms" for phase in report.phases)
        print(f"\natomic={atomic!r}, version {version}, fallback {report.fallback}: {phases}")
        return observe()

    with changeover.connect(model, engine, atomic=atomic, timeout=120) as link:
        first, second = sync(1), sync(2)
        assert fresh != first != second != fresh
        link.rollback()
        assert observe() == first
        assert sync(0) == fresh
        assert sync(2) == second
        link.rollback()
        assert observe() == fresh


def check_deltas(engine, model_of, observe, device="cpu"):
    """Deltas lead away from version 0 and back to it. Returns the share of the bytes that they cost, without
    `atomic` and with it."""
    fresh, model, shares = observe(), model_of(0).to(device), []

    def sync(seed):
        model.load_state_dict(model_of(0).state_dict())
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters() if seed else ():
            parameter.data[torch.rand(parameter.shape, generator=generator) < 0.01] *= -1  # no scale changes
        report = link.sync()
        return observe(), report.wire_bytes / report.bytes

    for atomic in (False, True):
        with changeover.connect(model, engine, atomic=atomic, delta=True, timeout=120) as link:
            first, second = sync(1)[0], sync(2)[0]
            assert fresh != first != second != fresh
            if atomic:
                link.rollback()
                assert observe() == first == sync(1)[0]
            (back, share), again = sync(0), sync(2)[0]
            assert (back, again) == (fresh, second)
            if atomic:
                link.rollback()
            # Each update is observed once, because a cached prefix changes the rounding on a GPU.
            assert (observe() if atomic else sync(0)[0]) == fresh
            shares.append(share)
    print(f"\ndeltas cost {shares[0]:.1%} of the bytes, and {shares[1]:.1%} with atomic=True")
    return shares

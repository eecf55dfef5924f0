"""The same atomic syncs and rollbacks for any live engine that started on version 0's files."""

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

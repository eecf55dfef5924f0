"""Pages take turns on the GPU."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from changeover.deltas.steps import interleaved


class Queue:
    """A device that does its work only when it is waited for."""

    def __init__(self):
        self.queued = self.done = 0

    def mark(self, timeout):
        reached = self.queued
        return SimpleNamespace(wait=lambda: setattr(self, "done", max(self.done, reached)))


@given(st.lists(st.integers(0, 4), max_size=8))
def test_results_come_in_order_and_each_step_finds_its_work_done(lengths):
    queue, begun, results, overlaps = Queue(), [], [], []

    def page(number):
        begun.append(number)
        assert len(begun) - len(results) <= 2
        for _ in range(lengths[number]):
            overlaps.append(queue.done < queue.queued)
            queue.queued = own = queue.queued + 1
            yield
            assert queue.done >= own
        return number

    for result in interleaved(map(page, range(len(lengths))), queue, 1):
        results.append(result)
    assert results == list(range(len(lengths)))
    assert any(overlaps) == any(map(min, lengths, lengths[1:]))

"""Plain torch in place of the kernels with which vLLM proposes tokens, and verifies them greedily."""

from itertools import pairwise

import torch


def rejection_greedy_sample_kernel_impl(output, ends, proposed, best, bonus, *_):
    for row, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        right = int((proposed[start:end] == best[start:end]).cumprod(0).sum())
        output[row, : right + 1] = torch.cat([best[start:end], bonus[row].flatten()])[: right + 1]


def eagle_prepare_next_token_padded_kernel_impl(
    sampled, discarded, backup, following, counts, limit, _, rows
):
    for row in range(rows):
        valid = [] if discarded[row] else [token for token in sampled[row].tolist() if 0 <= token < limit]
        following[row], counts[row] = valid[-1] if valid else backup[row], len(valid)


def eagle_prepare_inputs_padded_kernel_impl(ends, counts, starts, last, rejected, rows):
    for row, (start, end) in enumerate(pairwise([0, *ends[:rows].tolist()])):
        rejected[row] = end - start + 1 - counts[row] if end > start else 0
        last[row] = starts[row + 1] - 1 - rejected[row]


def install(_):
    for name, kernel in list(globals().items()):
        if name.endswith("_impl"):
            setattr(torch.ops._C, name, kernel)

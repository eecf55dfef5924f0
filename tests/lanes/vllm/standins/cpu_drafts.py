"""Plain torch in place of the kernels with which vLLM proposes tokens, and verifies them."""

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


def verify_at_random(sampler):
    """A proposal is accepted if the target draws the same token, which leaves its distribution as it is."""
    greedily = sampler.rejection_sample

    def verify(proposed, counts, most, ends, chances, logits, bonus, sampling, **options):
        if sampling.all_greedy:
            return greedily(proposed, counts, most, ends, chances, logits, bonus, sampling, **options)
        output = torch.full((len(counts), most + 1), sampler.PLACEHOLDER_TOKEN_ID, dtype=torch.int32)
        drawn = logits.softmax(-1).multinomial(1).flatten()
        rejection_greedy_sample_kernel_impl(output, ends, proposed, drawn, bonus)
        return output

    def expand(values, ends, _, replace_from=0, replace_to=0):
        counts = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)

    sampler.rejection_sample, sampler.expand_batch_to_tokens = verify, expand


def install(_):
    for name, kernel in list(globals().items()):
        if name.endswith("_impl"):
            setattr(torch.ops._C, name, kernel)

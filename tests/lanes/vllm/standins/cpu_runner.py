"""Plain torch in place of the kernels with which the V2 model runner builds a batch on a CPU.

`rows` gives, for each request in the batch, its row in the runner's tables. `starts` divides the batch's
tokens among the requests.
"""

from itertools import pairwise

import torch
from cpu_kernels import sample


def _requests(rows, starts):
    return zip(rows.tolist(), pairwise(starts.tolist()), strict=False)


def gather_block_table_cpu(table, output, rows, counts, padded):
    for at, row in enumerate(rows.tolist()):
        output[at, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    for row, (start, end) in _requests(rows, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[row, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(inputs, following, rows, starts, tokens, prompt_lengths, computed):
    """`following` is for drafts, which this runner doesn't have."""
    for row, (start, end) in _requests(rows, starts):
        if (done := int(computed[row])) < prompt_lengths[row]:
            inputs[start:end] = tokens[row, done : done + end - start]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, (row, (start, end)) in enumerate(_requests(rows, starts)):
        done = int(computed[row])
        lengths[at] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompt_lengths, *drafts):
    last, rows = starts[1 : len(rows) + 1].long() - 1, rows.long()
    decoding = lengths[: len(rows)] > prompt_lengths[rows]
    inputs[last[decoding]] = sampled.flatten()[rows[decoding]].to(inputs.dtype)
    return last


def post_update_cpu(rows, computed, last, counts, sampled, how_many, rejected, starts, tokens, totals):
    for at, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[at, : how_many[at]].tolist():
            last[row] = tokens[row, totals[row]] = token
            totals[row] += 1
            if counts is not None:
                counts[row, token] += 1
        computed[row] += (0 if starts is None else starts[at + 1] - starts[at]) - rejected[at]


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, apply_temperature, *options):
    rows, chosen = rows.long(), logits.argmax(-1)
    if (random := temperatures[rows] > 0).any():
        scaled = logits / temperatures[rows, None] if apply_temperature else logits
        chosen[random] = sample(scaled[random], (seeds[rows] ^ positions)[random])
    return chosen


def install(standalone):
    for name, kernel in list(globals().items()):
        if name.endswith("_cpu"):
            setattr(torch.ops._C, name, kernel)
    runner = standalone.StandaloneCPUModelRunner
    load = runner.load_model

    def load_model(self, *args, weights_allocation_context, **kwargs):
        with weights_allocation_context:  # as a GPU's runner does, so that sleep takes the weights
            load(self, *args, **kwargs)

    runner.load_model = load_model

"""Plain torch in place of the kernels with which SGLang verifies a chain of drafted tokens."""

import copy
from unittest.mock import patch

import torch


def build_chain(parents, scores, lengths, mask, positions, index, following, sibling, topk, steps, width, _):
    assert topk == 1
    positions.copy_((lengths[:, None] + torch.arange(width)).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    following[:, :-1] = torch.arange(1, width)


def verify_chain(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    right = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    accept_token_num.copy_(right)
    for row, count in enumerate(right.tolist()):
        kept = accept_index[row, : count + 1] = retrive_index[row, : count + 1]
        predicts[kept] = target_predict[row, : count + 1].to(predicts.dtype)


def last_accepted(tokens, counts, output, width):
    output.copy_(tokens.view(-1, width)[range(len(counts)), counts.long() - 1])


def slots_between(rows, table, starts, ends, output, _):
    slots = torch.cat([table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    output[: len(slots)] = slots


def slots_after(rows, table, lengths, output, width, topk, steps):
    slots_between(rows, table, lengths, lengths + topk * steps, output, width)


def assign_slots(rows, table, starts, ends, slots, _):
    counts = (ends - starts).tolist()
    for row, start, part in zip(rows, starts, slots[: sum(counts)].split(counts), strict=True):
        table[row, start : start + len(part)] = part


def install_allocation(module):
    module.assign_req_to_token_pool_cpu = assign_slots


def install_trees(module):
    module.sgl_build_tree_kernel_efficient_cpu, module.sgl_verify_tree_greedy_cpu = build_chain, verify_chain


def install_bonus(module):
    module.fill_bonus_tokens_cpu = last_accepted


def install_slots(module):
    module.assign_extend_cache_locs_cpu = slots_between
    module.assign_draft_cache_locs_contiguous_cpu = slots_after


def install_sharing(module):
    """DeepSeek's draft waits for a GPU after it has taken its target's embedding and head."""
    draft = module.DeepseekV3ForCausalLMNextN
    if not torch.cuda.is_available():
        draft.set_embed_and_head = patch("torch.cuda.synchronize", lambda: None)(draft.set_embed_and_head)


def install_attention(module):
    """SGLang's plain-torch attention can verify a chain as it extends a prompt."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    extend, factory = TorchNativeAttnBackend.forward_extend, module.DraftBackendFactory
    create = factory.create_draft_extend_backend

    def forward_extend(self, q, k, v, layer, batch, *more, **options):
        if batch.forward_mode.is_target_verify():
            batch, width = copy.copy(batch), len(q) // len(batch.seq_lens)
            batch.extend_prefix_lens, batch.seq_lens = batch.seq_lens, batch.seq_lens + width
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, width)
        return extend(self, q, k, v, layer, batch, *more, **options)

    def create_draft_extend_backend(self):
        plain = isinstance(self.draft_model_runner.attn_backend, TorchNativeAttnBackend)
        return self.draft_model_runner.attn_backend if plain else create(self)

    TorchNativeAttnBackend.forward_extend = forward_extend
    factory.create_draft_extend_backend = create_draft_extend_backend

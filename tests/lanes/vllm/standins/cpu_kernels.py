"""Plain torch in place of the CPU kernels that vLLM's wheel lacks. Everything above them is vLLM's own.

Like the real ones, the MoE and linear kernels read only weights that were packed for them after loading, so
an engine whose packing is missed, stale or done twice gives other tokens.
"""

import torch
import torch.nn.functional as F


def slot_mapping(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff().clamp(min=0).long())
    at = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, at // block_size] * block_size + at % block_size


def write_cache(key, value, key_cache, value_cache, slots, isa, **scales):
    slots, block_size = slots[: len(key)], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[: len(slots)]
    value_cache[slots // block_size, :, slots % block_size] = value[: len(slots)]


def attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **more
):
    assert more["causal"] and more["alibi_slopes"] is None and more["s_aux"] is None and not more["softcap"]
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows, blocks = slice(*starts[request : request + 2]), block_table[request, : -(-length // block_size)]
        keys, values = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache))
        queries = query[rows].transpose(0, 1)
        behind = torch.arange(length - queries.shape[1], length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < (more["sliding_window"] if more["sliding_window"] > 0 else length))
        output[rows] = F.scaled_dot_product_attention(
            queries.float(), keys.float(), values.float(), seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def latent_attention(output, query, cache, scale, block_table, seq_lens):
    for request, length in enumerate(seq_lens.tolist()):
        latent = cache[block_table[request, : -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
        output[request] = (query[request].float() @ latent.T * scale).softmax(-1) @ latent[
            :, : output.shape[-1]
        ]


def pack_experts(weight, output, isa):
    """The same shape, with other bytes. Packing twice doesn't undo it."""
    output.copy_(weight.roll(1, dims=1))


def experts(output, hidden, w13, w2, w13_bias, w2_bias, weights, chosen, skip_weighted, activation, isa):
    assert activation == "silu" and w13_bias is None and not skip_weighted
    output.copy_(mix_experts(hidden, w13.roll(-1, dims=1), w2.roll(-1, dims=1), weights, chosen))


def mix_experts(hidden, w13, w2, weights, chosen):
    total = torch.zeros(hidden.shape)
    for expert in chosen.unique().tolist():
        rows, slot = (chosen == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden[rows].float(), w13[expert].float()).chunk(2, dim=-1)
        result = F.linear(F.silu(gate) * up, w2[expert].float())
        total.index_add_(0, rows, result * weights[rows, slot, None])
    return total


def sample(logits, seeds):
    noise = [
        torch.empty(logits.shape[1]).exponential_(generator=torch.Generator().manual_seed(seed))
        for seed in seeds.tolist()
    ]
    return (logits - torch.stack(noise).log()).argmax(-1)


def gate(output, values):
    gates, ups = values.chunk(2, dim=-1)
    output.copy_(F.silu(gates) * ups)


def to_fp8(output, values, scale, group_shape=None):
    output.copy_((values.float() / scale).clamp(-448, 448))


def to_scaled_fp8(output, values, scale):
    to_fp8(output, values, scale.copy_(values.float().abs().max() / 448))


class Matmul:
    """As with oneDNN, the weights live on behind a handle that Python can't see into."""

    __slots__ = ("run",)

    def __init__(self, weight, cache_size):
        self.run = weight.clone().__rmatmul__


def install(ops):
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    torch.ops._C.fused_gumbel_argmax = sample
    torch.ops._C.static_scaled_fp8_quant = to_fp8
    torch.ops._C.dynamic_scaled_fp8_quant = to_scaled_fp8
    torch.ops._C.silu_and_mul = gate
    torch.ops._C.gelu_new = lambda output, x: output.copy_(F.gelu(x, approximate="tanh"))
    torch.ops._C.prepack_moe_weight = pack_experts
    torch.ops._C.cpu_fused_moe = experts
    ops.cpu_attn_get_scheduler_metadata = lambda **shapes: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attention
    ops.mla_decode_kvcache_cpu = latent_attention
    ops._supports_onednn = False  # which leaves linear layers as they are on a GPU; one test turns it on
    ops.create_onednn_mm = Matmul
    ops.onednn_mm = lambda matmul, x, bias: matmul.run(x) if bias is None else matmul.run(x) + bias

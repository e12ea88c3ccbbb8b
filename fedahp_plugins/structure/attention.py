"""Attention with fewer heads: the attributes that count them, and torch's own layer."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

#: What attention modules call their query projection, which may also give keys and values.
_QUERY = re.compile(r"(^|_|w)q|c_attn|in_proj", re.IGNORECASE)
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads", "h")
_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "d_k")
#: The other attributes that go with the number of heads.
_TOTALS = ("num_key_value_heads", "all_head_size", "inner_dim", "attn_dim", "split_size")


def query_of(module: nn.Module) -> nn.Module | None:
    """The query projection, if this is an attention module of the usual make."""
    if _integer(module, _HEAD_COUNTS + _HEAD_SIZES) is None:
        return None
    for name, child in module.named_children():
        if _QUERY.search(name) and hasattr(child, "weight"):
            layer: nn.Module = getattr(child, "base_layer", child)  # under LoRA
            return layer
    return None


def head_count(module: nn.Module, width: int) -> int | None:
    """How many heads give the `width` features that the output projection reads."""
    size = _integer(module, _HEAD_SIZES)
    return width // size if size else _integer(module, _HEAD_COUNTS)


def recount_heads(module: nn.Module, old: int, new: int) -> None:
    """The query projection had `old` outputs, and has `new`."""
    values = {name: _integer(module, (name,)) for name in _HEAD_COUNTS + _TOTALS}
    for name, value in values.items():
        if value and value * new % old == 0:
            setattr(module, name, value * new // old)


def _integer(module: nn.Module, names: tuple[str, ...]) -> int | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if type(value) is int), None)


def can_narrow(layer: Any) -> bool:
    plain = type(layer) in (nn.MultiheadAttention, NarrowAttention)
    packed = plain and isinstance(layer.in_proj_weight, nn.Parameter)
    return packed and layer.bias_k is None and not layer.add_zero_attn


def narrow_attention(layer: Any) -> None:
    """torch's layer insists that its heads fill its width, so one with fewer changes class."""
    if can_narrow(layer):
        layer.num_heads = len(layer.in_proj_weight) // (3 * layer.head_dim)
        whole = layer.num_heads * layer.head_dim == layer.embed_dim
        layer.__class__ = nn.MultiheadAttention if whole else NarrowAttention
        layer._qkv_same_embed_dim = whole  # False keeps the encoder layer off its fused kernel


class NarrowAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` whose heads together are narrower than `embed_dim`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint that attn_mask is causal
    ) -> tuple[Tensor, Tensor | None]:
        swapped = query.dim() == 3 and not self.batch_first
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        q, k, v = (
            functional.linear(x.transpose(0, 1) if swapped else x, weight, bias)
            .unflatten(-1, (self.num_heads, self.head_dim))
            .transpose(-3, -2)
            for x, weight, bias in zip(
                (query, key, value), self.in_proj_weight.chunk(3), biases, strict=True
            )
        )
        mask = self._mask(attn_mask, key_padding_mask, q)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            logits = q @ k.transpose(-2, -1) * self.head_dim**-0.5
            weights = (logits if mask is None else logits + mask).softmax(-1)
            weights = functional.dropout(weights, dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            causal = is_causal and mask is None
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return output.transpose(0, 1) if swapped else output, weights

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
        """Both masks as one to add, which broadcasts to (batch, heads, queries, keys)."""

        def additive(mask: Tensor) -> Tensor:
            if mask.is_floating_point():
                return mask
            return torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf)

        if pairs is not None:
            pairs = additive(pairs)
            if pairs.dim() == 3 and q.dim() == 4:
                pairs = pairs.unflatten(0, (len(q), self.num_heads))
        if padding is None:
            return pairs
        padding = additive(padding)[..., None, None, :]
        return padding if pairs is None else pairs + padding

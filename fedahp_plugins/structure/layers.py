"""What pruning needs to know of each type of layer. A new type needs only an entry here."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from fedahp_plugins.structure.attention import narrow_attention


class Axis(NamedTuple):
    """A dimension of a tensor that holds one side's channels, one or more times over."""

    tensor: Tensor
    dim: int
    #: These are the channels' own filters, not a use of them.
    produces: bool = False


class Kind:
    """A layer that treats each channel alone, as a norm does. The others override that."""

    types: tuple[type, ...] = ()
    #: Where its outputs have their channels, if it mixes channels and so starts a group.
    channel_dim: int | None = None
    #: Its statistics are taken across channels, and so change with the width.
    pools_channels = False
    #: Its further arguments are a state of the width of its outputs.
    recurrent = False

    def matches(self, layer: nn.Module) -> bool:
        return isinstance(layer, self.types)

    def mixes(self, layer: Any) -> bool:
        """Whether inputs and outputs are different channels."""
        return self.channel_dim is not None

    def widths(self, layer: Any) -> tuple[int, int] | None:
        """Of its inputs and outputs; None if it takes any."""
        axes = self.outputs(layer)
        return (len(axes[0].tensor),) * 2 if axes else None

    def inputs(self, layer: Any) -> list[Axis]:
        return self.outputs(layer)

    def outputs(self, layer: Any) -> list[Axis]:
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        return [Axis(tensor, 0) for tensor in own if tensor.numel() > 1]

    def parts(self, layer: Any) -> int:
        """Its channels lie in so many equal parts, which must stay equal."""
        return 1

    def describe(self, layer: Any) -> None:
        """Bring the attributes that describe the layer in line with its tensors."""


class Convolution(Kind):
    types, channel_dim = (nn.modules.conv._ConvNd,), 1

    def mixes(self, layer: Any) -> bool:
        return not 1 < layer.groups == layer.in_channels == layer.out_channels

    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.in_channels, layer.out_channels

    def inputs(self, layer: Any) -> list[Axis]:
        return [Axis(layer.weight, int(not layer.transposed))]

    def outputs(self, layer: Any) -> list[Axis]:
        return _filters(layer, int(layer.transposed and self.mixes(layer)))

    def parts(self, layer: Any) -> int:
        return layer.groups if self.mixes(layer) else 1

    def describe(self, layer: Any) -> None:
        first, second = layer.weight.shape[:2]
        if not self.mixes(layer):
            layer.groups = first
        widths = (first, second * layer.groups)
        layer.in_channels, layer.out_channels = widths if layer.transposed else widths[::-1]


class Linear(Kind):
    types, channel_dim = (nn.Linear,), -1
    out_dim = 0

    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.weight.shape[1 - self.out_dim], layer.weight.shape[self.out_dim]

    def inputs(self, layer: Any) -> list[Axis]:
        return [Axis(layer.weight, 1 - self.out_dim)]

    def outputs(self, layer: Any) -> list[Axis]:
        return _filters(layer, self.out_dim)

    def describe(self, layer: Any) -> None:
        layer.in_features, layer.out_features = self.widths(layer)


class TransposedLinear(Linear):
    """transformers' `Conv1D`, whose weight is (in, out)."""

    out_dim = 1

    def matches(self, layer: nn.Module) -> bool:
        return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")

    def describe(self, layer: Any) -> None:
        layer.nx, layer.nf = self.widths(layer)


class Recurrent(Kind):
    """All layers and both directions have one hidden size, so they lose the same units."""

    types, channel_dim, recurrent = (nn.RNNBase, nn.RNNCellBase), -1, True

    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.input_size, getattr(layer, "proj_size", 0) or (
            layer.hidden_size * self.parts(layer)
        )

    def inputs(self, layer: Any) -> list[Axis]:
        return [Axis(t, 1) for name, t in layer.named_parameters() if self._reads_input(name)]

    def outputs(self, layer: Any) -> list[Axis]:
        if getattr(layer, "proj_size", 0):
            return []
        tensors = dict(layer.named_parameters())
        readers = [t for name, t in tensors.items() if t.dim() > 1 and not self._reads_input(name)]
        return [Axis(t, 0, t.dim() > 1) for t in tensors.values()] + [Axis(t, 1) for t in readers]

    def parts(self, layer: Any) -> int:
        return 2 if getattr(layer, "bidirectional", False) else 1

    def describe(self, layer: Any) -> None:
        from_input, from_hidden, *_ = layer.parameters()
        layer.input_size = from_input.shape[1]
        if not getattr(layer, "proj_size", 0):
            layer.hidden_size = from_hidden.shape[1]

    def _reads_input(self, name: str) -> bool:
        return name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")


class BatchNorm(Kind):
    types = (nn.modules.batchnorm._NormBase,)  # InstanceNorm too

    def describe(self, layer: Any) -> None:
        layer.num_features = len(layer.weight if layer.affine else layer.running_mean)


class GroupNorm(Kind):
    types, pools_channels = (nn.GroupNorm,), True

    def parts(self, layer: Any) -> int:
        return int(layer.num_groups)

    def describe(self, layer: Any) -> None:
        layer.num_channels = len(layer.weight)


class LayerNorm(Kind):
    types, pools_channels = (nn.LayerNorm, nn.RMSNorm), True

    def describe(self, layer: Any) -> None:
        layer.normalized_shape = tuple(layer.weight.shape)


class PReLU(Kind):
    types = (nn.PReLU,)

    def describe(self, layer: Any) -> None:
        layer.num_parameters = len(layer.weight)


class Embedding(Kind):
    """Its width stays. Another vocabulary loads."""

    types = (nn.Embedding, nn.EmbeddingBag)

    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.embedding_dim, layer.embedding_dim

    def outputs(self, layer: Any) -> list[Axis]:
        return []

    def describe(self, layer: Any) -> None:
        layer.num_embeddings, layer.embedding_dim = layer.weight.shape


class Attention(Embedding):
    """torch's own. The width around it stays, and its heads are a group of their own."""

    types = (nn.MultiheadAttention,)  # type: ignore[assignment]

    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.embed_dim, layer.embed_dim

    def describe(self, layer: Any) -> None:
        narrow_attention(layer)


_KINDS = (
    Convolution(),
    Linear(),
    TransposedLinear(),
    Recurrent(),
    BatchNorm(),
    GroupNorm(),
    LayerNorm(),
    PReLU(),
    Embedding(),
    Attention(),
)


def kind_of(layer: object) -> Kind | None:
    if not isinstance(layer, nn.Module):
        return None
    return next((kind for kind in _KINDS if kind.matches(layer)), None)


def is_norm(layer: object) -> bool:
    return isinstance(kind_of(layer), BatchNorm | GroupNorm | LayerNorm)


def _filters(layer: Any, dim: int) -> list[Axis]:
    return [Axis(layer.weight, dim, True), *([] if layer.bias is None else [Axis(layer.bias, 0)])]

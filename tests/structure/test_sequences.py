"""Attention loses heads, and recurrent layers lose units."""

import copy

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from tests.structure.zoo import Net

X = torch.randn(3, 7, 16, generator=torch.Generator().manual_seed(0))


def prune_and_compare(model, *inputs):
    """The pruned model must load into the class, and compute what zeros in the whole one do."""
    server = ahp.Server(model, inputs, ahp.Config(method="fedavg"))
    assert server.prune(0.5)
    small, padded = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    ahp.load_state_dict(small, server.model.state_dict())
    padded.load_state_dict(server.padded_state_dict())
    with torch.no_grad():
        torch.testing.assert_close(small(*inputs), padded(*inputs))
    return small, padded


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("reads", ["outputs", "state"])
def test_stacked_recurrent_layers_shrink(kind, directions, reads):
    def forward(m, x):
        outputs, state = m.rnn(m.before(x))
        last = (state[0] if kind is nn.LSTM else state)[-directions:]
        return m.after(outputs[:, -1] if reads == "outputs" else torch.cat(list(last), 1))

    rnn = kind(12, 20, 3, batch_first=True, bidirectional=directions == 2)
    model = Net(forward, before=nn.Linear(16, 12), rnn=rnn, after=nn.Linear(20 * directions, 2))
    small, _ = prune_and_compare(model, X)
    assert (small.rnn.input_size, small.rnn.hidden_size) == (6, 10)


def test_an_encoder_and_the_decoder_that_takes_its_state_shrink_together():
    model = Net(
        lambda m, x: m.out(m.decoder(x, m.encoder(x)[1])[0]),
        encoder=nn.GRU(16, 20, 2),
        decoder=nn.GRU(16, 20, 2),
        out=nn.Linear(20, 2),
    )
    small, _ = prune_and_compare(model, X)
    assert small.encoder.hidden_size == small.decoder.hidden_size == 10


def test_a_cell_in_a_loop_shrinks():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return m.out(state[0])

    small, _ = prune_and_compare(Net(forward, cell=nn.LSTMCell(16, 20), out=nn.Linear(20, 2)), X)
    assert small.cell.hidden_size == 10


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_loses_heads_and_takes_masks_as_before(batch_first):
    model = nn.Transformer(16, 4, 2, 1, 32, batch_first=batch_first)
    small, padded = prune_and_compare(model, X, X)
    heads = [m.num_heads for m in small.modules() if isinstance(m, nn.MultiheadAttention)]
    assert heads == [2] * 4
    batch, length = X.shape[:2] if batch_first else X.shape[1::-1]
    padding = torch.arange(length).expand(batch, -1) == length - 1
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = model.generate_square_subsequent_mask(length)
    with torch.no_grad():
        torch.testing.assert_close(small(X, X, **masks), padded(X, X, **masks))
    ours, theirs = small.decoder.layers[0].self_attn, padded.decoder.layers[0].self_attn
    output, weights = ours(X[0], X[1], X[1])
    torch.testing.assert_close(output, theirs(X[0], X[1], X[1])[0])
    torch.testing.assert_close(weights.sum(-1), torch.ones(7))
    ahp.load_state_dict(small, model.state_dict())
    assert type(ours) is nn.MultiheadAttention


class Fused(nn.Module):
    """One projection, with all queries first or with each head's three parts together."""

    def __init__(self, by_head):
        super().__init__()
        self.num_heads, self.by_head = 4, by_head
        self.qkv, self.proj = nn.Linear(16, 3 * 24), nn.Linear(24, 16)

    def forward(self, x):
        if self.by_head:
            parts = self.qkv(x).unflatten(-1, (self.num_heads, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            parts = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = parts.unbind(0)
        return self.proj(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("by_head", [False, True])
def test_attention_of_ones_own_loses_heads(by_head):
    small, _ = prune_and_compare(Fused(by_head), X)
    assert (small.num_heads, small.proj.in_features) == (2, 12)

"""A custom decoder: decoder.kind=gated_attention:GatedAttention"""

from torch import nn


class GatedAttention(nn.Module):
    """A layer with no MLP, in which a gate decides how much of attention's result each token takes."""

    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.gate = nn.Linear(hidden, hidden)
        self.output = nn.Linear(hidden, hidden)

    def forward(self, hidden, tools):
        normed = self.norm(hidden)
        query, key, value = self.qkv(normed).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = tools.attend(query, key, value).flatten(1)
        return hidden + tools.dropout(self.output(attended * self.gate(normed).sigmoid()))

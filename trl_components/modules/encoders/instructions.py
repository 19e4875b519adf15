"""Reading and writing instructions."""

import torch
from torch import Tensor, nn

from trl_components.graphs.tracing import is_tracing
from trl_components.text import PADDING


class InstructionEncoder(nn.Module):
    """Token ids [..., length] to a GRU's state after the last real token [..., width]."""

    def __init__(self, tokens: int, width: int = 32) -> None:
        super().__init__()
        self.out_features = width
        self.embedding = nn.Embedding(tokens, width)
        # Only the weights are used. nn.GRU would not compile, or skip padding.
        self.cell = nn.GRUCell(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        cell, linear = self.cell, nn.functional.linear
        if tokens.is_cpu and not is_tracing():  # Padding changes nothing, and takes time.
            used = tokens.reshape(-1, tokens.shape[-1]).any(0).nonzero()
            tokens = tokens[..., : int(used[-1]) + 1 if len(used) else 1]
        by_time = tokens.movedim(-1, 0)
        inputs = linear(self.embedding(by_time), cell.weight_ih, cell.bias_ih)
        state = inputs.new_zeros((*tokens.shape[:-1], self.out_features))
        for time, (x, is_real) in enumerate(zip(inputs, by_time != PADDING, strict=True)):
            hidden = linear(state, cell.weight_hh, cell.bias_hh) if time else cell.bias_hh
            (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, -1), hidden.chunk(3, -1)
            new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
            stepped = new + torch.sigmoid(x_keep + h_keep) * (state - new)
            state = torch.where(is_real.unsqueeze(-1), stepped, state)
        return state


class EmbeddingReader(nn.Module):
    """A sentence's embedding [..., size], of length 1, to a few features [..., width]."""

    def __init__(self, size: int, width: int = 32) -> None:
        super().__init__()
        self.out_features, self.linear = width, nn.Linear(size, width)

    def forward(self, embedding: Tensor) -> Tensor:
        return self.linear(embedding * self.linear.in_features**0.5).tanh()


class InstructionWriter(nn.Module):
    """A GRU encoder-decoder from a sequence of states [B, T, S] to an instruction [B, L].

    Padding ends a sentence, so it is predicted like any word.
    """

    def __init__(self, state_size: int, tokens: int, width: int = 64) -> None:
        super().__init__()
        self.start = tokens
        self.project = nn.Sequential(nn.Linear(state_size, 2 * width), nn.ReLU())
        self.encoder = nn.GRU(2 * width, width, batch_first=True)
        self.embedding = nn.Embedding(tokens + 1, width)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, tokens)

    def forward(self, states: Tensor, instruction: Tensor) -> Tensor:
        """Logits [B, L, tokens], each given the start token and the true words before it."""
        before = nn.functional.pad(instruction[:, :-1], (1, 0), value=self.start)
        context = self._summary(states)
        return self.head(self.decoder(self.embedding(before) + context)[0] + context)

    def _summary(self, states: Tensor) -> Tensor:
        """[B, 1, width]. Every decoder step sees it, so late words learn as fast as early."""
        return self.encoder(self.project(states))[0][:, -1:]

    @torch.no_grad()
    def write(self, states: Tensor, length: int) -> Tensor:
        """Decode greedily from the start token, with no sight of the answer."""
        context, state = self._summary(states), None
        word = torch.full((len(states), 1), self.start, device=states.device)
        words = []
        for _ in range(length):
            output, state = self.decoder(self.embedding(word) + context, state)
            word = self.head(output + context).argmax(-1).masked_fill(word == PADDING, PADDING)
            words.append(word)
        return torch.cat(words, 1)

"""Learning to describe what the agent did (HIPSS)."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.encoders.instructions import InstructionWriter
from trl_components.spaces import observation_entries
from trl_components.training.optimizer_state import load_optimizer_state, optimizer_state

_CAPACITY, _HOLD_OUT_EVERY, _FEWEST_HELD_OUT, _BATCH = 5_000, 5, 20, 64


class InstructionLearner:
    """Learns from successful episodes to write their instruction from their last states.

    Every fifth success is held out. The model is trusted only while it gets more than `threshold`
    of those right as whole sentences: most single words are right without knowing the colour.
    It is small, so it stays on the CPU, and each process of a job has its own.

    Args:
        observation_space, text_key: the model reads this space's vector entries.
        tokens: one more than the largest token id.
        steps: how many of an episode's last states it reads.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        tokens: int,
        *,
        text_key: str | None = None,
        steps: int = 4,
        threshold: float = 0.7,
        lr: float = 3e-3,
    ) -> None:
        entries = [
            e for e in observation_entries(observation_space, text_key) if e.kind == "vector"
        ]
        if not entries:
            raise InputError("Learned hindsight needs an observation with a vector entry.")
        self.in_keys = [entry.key for entry in entries]
        self.steps, self._threshold, self.accuracy = steps, threshold, 0.0
        self.model = InstructionWriter(sum(spaces.flatdim(e.space) for e in entries), tokens)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr, fused=True)
        self._states, self._instructions, self._count = torch.zeros(0), torch.zeros(0), 0

    @property
    def is_trusted(self) -> bool:
        return self.accuracy > self._threshold

    def add(self, states: Mapping[Any, Tensor], instructions: Tensor) -> None:
        """Successful episodes: entries [N, steps, ...], and their instructions [N, length]."""
        flat = self._flat(states)
        if not self._count:
            self._states = torch.zeros(_CAPACITY, *flat.shape[1:])
            self._instructions = torch.zeros(_CAPACITY, instructions.shape[1], dtype=torch.long)
        rows = (self._count + torch.arange(len(flat))) % _CAPACITY
        self._states[rows], self._instructions[rows] = flat, instructions.cpu()
        self._count += len(flat)

    def fit(self, updates: int) -> None:
        """Train, then measure `accuracy` on the latest held-out episodes."""
        rows = torch.arange(max(0, self._count - _CAPACITY), self._count) % _CAPACITY
        held_out, training = rows[rows % _HOLD_OUT_EVERY == 0], rows[rows % _HOLD_OUT_EVERY != 0]
        if len(held_out) < _FEWEST_HELD_OUT:
            return
        sentences = self._instructions[:, : self._length()]
        for batch in training[torch.randint(len(training), (updates, _BATCH))]:
            logits = self.model(self._states[batch], sentences[batch])
            self._optimizer.zero_grad()
            nn.functional.cross_entropy(logits.mT, sentences[batch]).backward()
            self._optimizer.step()
        held_out = held_out[-200:]
        written = self.model.write(self._states[held_out], sentences.shape[1])
        self.accuracy = (written == sentences[held_out]).all(-1).float().mean().item()

    def write(self, states: Mapping[Any, Tensor]) -> Tensor:
        words = self.model.write(self._flat(states), self._length())
        return nn.functional.pad(words, (0, self._instructions.shape[1] - words.shape[1]))

    def _length(self) -> int:
        return max(self._instructions.any(0).nonzero().flatten().tolist(), default=0) + 1

    def _flat(self, states: Mapping[Any, Tensor]) -> Tensor:
        parts = [states[key].reshape(*states[key].shape[:2], -1) for key in self.in_keys]
        return torch.cat(parts, -1).cpu().float()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizer_state(self._optimizer),
            "episodes": [self._states, self._instructions],
            "counters": [self._count, self.accuracy],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        load_optimizer_state(self._optimizer, state["optimizer"])
        self._states, self._instructions = (tensor.clone() for tensor in state["episodes"])
        self._count, self.accuracy = state["counters"]

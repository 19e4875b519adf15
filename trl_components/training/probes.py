"""Measuring a value network on states that it is not trained on."""

import numpy as np
import torch

from trl_components.collectors import GymCollector
from trl_components.collectors.sources import EnvSource
from trl_components.modules import RainbowNetwork
from trl_components.modules.base import text_use
from trl_components.modules.statistics import in_eval_mode
from trl_components.seeding import preserved_random_state
from trl_components.spaces import INSTRUCTION
from trl_components.text import Vocabulary


class HeldOutValues:
    """Gives `eval_q`, the mean greedy value on `states` steps of random play."""

    def __init__(
        self, env: EnvSource, network: RainbowNetwork, *, seed: int, states: int = 500
    ) -> None:
        self._network, text = network, text_use(network)
        # Words of its own, so that the run's vocabulary does not depend on these states.
        self._words = Vocabulary(max_length=1_000, max_words=1_000_000)
        with preserved_random_state():
            np.random.seed(seed)
            collector = GymCollector(
                env, frames_per_batch=states, seed=seed, text_key=text.key, vocabulary=self._words
            )
            self._states = collector.collect()[0].select(*network.in_keys)
            collector.shutdown()
        self._texts = []
        if INSTRUCTION in self._states and any(x.kind == "text" for x in collector.entries):
            self._texts = [self._words.decode(ids) for ids in self._states[INSTRUCTION].tolist()]

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        network, batch = self._network, self._states.copy()
        vocabulary = text_use(network).vocabulary
        if self._texts and vocabulary is not None:  # It grows as the run goes on.
            batch[INSTRUCTION] = np.array([vocabulary.encode(text) for text in self._texts])
        with in_eval_mode(network.modules()):
            values = network.q_values(batch.to(network.support.device))
        return {"eval_q": values.amax(-1).mean().item()}

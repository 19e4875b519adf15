"""Measuring a value network on states that it is not trained on."""

import numpy as np
import torch

from trl_components.collectors import GymCollector
from trl_components.collectors.players.opening import EnvSource, is_open
from trl_components.envs.batched.interfaces import size_of
from trl_components.modules import QActor
from trl_components.modules.actors import act
from trl_components.modules.encoders.base import text_use
from trl_components.modules.norms import in_eval_mode
from trl_components.process.seeding import preserved_random_state
from trl_components.spaces import ACTION_MASK
from trl_components.text import Vocabulary


class HeldOutValues:
    """Gives `eval_q`, the mean greedy value on `states` steps of random play."""

    def __init__(self, env: EnvSource, network: QActor, *, seed: int, states: int = 500) -> None:
        self._network, text = network, text_use(network)
        # Words of its own, so that the run's vocabulary does not depend on these states.
        self._words = (text.vocabulary or Vocabulary()).scratch()
        with preserved_random_state():
            np.random.seed(seed)
            env = env if isinstance(env, str) or is_open(env) else env()  # type: ignore[operator]
            count = size_of(env)
            collector = GymCollector(
                env,
                frames_per_batch=states + -states % count,
                seed=seed,
                text_key=text.key,
                vocabulary=self._words,
            )
            self._states = (
                collector.collect().reshape(-1).select(*network.in_keys, ACTION_MASK, strict=False)
            )
            collector.shutdown()
        keys = [x.key for x in collector.entries if x.kind == "text" and x.key in network.in_keys]
        self._texts = {
            key: list(map(self._words.decode, self._states[key].tolist())) for key in keys
        }

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        network, batch = self._network, self._states.copy()
        vocabulary = text_use(network).vocabulary
        for key, texts in self._texts.items() if vocabulary is not None else ():
            batch[key] = np.array([vocabulary.encode(text) for text in texts])  # type: ignore[union-attr]
        batch = batch.to(network.choices.owner.device)
        with in_eval_mode(network.modules()):
            values, best = network.q_values(batch), act(network, batch, explore=False)
        return {"eval_q": values.gather(-1, network.choices.chosen_in(best)).mean().item()}

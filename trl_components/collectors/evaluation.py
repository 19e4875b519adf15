"""Scoring a policy."""

import math
import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trl_components.collectors.acting.actions import ActionSource, stack_observations
from trl_components.collectors.acting.calling import check_policy
from trl_components.collectors.episodes import Episode, success_rate
from trl_components.collectors.players.base import Acting
from trl_components.collectors.players.opening import EnvSource, is_open, open_envs
from trl_components.collectors.players.runners import Runner
from trl_components.collectors.players.tensor_player import TensorPlayer
from trl_components.envs.edge import Arrays, Wanted
from trl_components.envs.statistics.normalizers import Normalizing, holding
from trl_components.envs.statistics.records import Carried, Layer, carried_by, layers_of
from trl_components.errors import InputError, NonFiniteError
from trl_components.modules.encoders.base import text_use
from trl_components.process.seeding import derive_seed, preserved_random_state
from trl_components.process.signals import WATCH
from trl_components.protocols import Scaling
from trl_components.text import Vocabulary

_UNLIKELY = 8
"""So many episodes will hardly begin as their neighbours do by chance."""


@dataclass(frozen=True)
class Evaluation:
    episodes: list[Episode]

    @property
    def mean_return(self) -> float:
        return float(np.mean([episode.total_reward for episode in self.episodes]))

    @property
    def std_return(self) -> float:
        return float(np.std([episode.total_reward for episode in self.episodes]))

    @property
    def success_rate(self) -> float | None:
        """None if the environment does not report success."""
        return success_rate(self.episodes)

    @property
    def steps(self) -> int:
        return sum(episode.length for episode in self.episodes)


def evaluate(
    env: EnvSource,
    policy: Any,
    *,
    episodes: int = 10,
    num_envs: int = 1,
    seed: int = 0,
    max_steps: int = 30_000,
    epsilon: float = 0.0,
    text_key: str | None = None,
    vocabulary: Vocabulary | None = None,
    subprocesses: bool = False,
) -> Evaluation:
    """Play whole episodes with the deterministic policy, or at random if `policy` is None.

    Each environment plays a fixed share of them, since keeping the first to finish would favour
    short ones. The global random state is left as it was. The environment's normalisers are frozen
    at the statistics that the policy was trained with, and returns are those from before them.

    Args:
        env: as for `GymCollector`. An environment that is passed in is left open.
        max_steps: an episode is cut here, with a warning, and its return so far counts.
        epsilon: the chance of a random action at each step.
        text_key, vocabulary: those of the collector that trained the policy. They are needed if
            the policy reads text and its encoder does not hold them.
    """
    if episodes < 1 or max_steps < 1:
        raise InputError("episodes and max_steps must be at least 1.")
    if not 0 <= epsilon <= 1:
        raise InputError(f"epsilon is a chance from 0 to 1, not {epsilon}.")
    check_policy(policy)
    declared = text_use(policy)
    text_key, vocabulary = text_key or declared.key, vocabulary or declared.vocabulary
    with preserved_random_state():
        # Environments that draw from the global generators repeat too.
        random.seed(seed)
        np.random.seed(derive_seed(seed))
        torch.manual_seed(seed)
        runner = open_envs(env, num_envs, subprocesses, Wanted(text_key), policy)
        try:
            with holding(
                runner.normalizers, _statistics_for(policy, runner.normalizers, is_open(env))
            ):
                if not isinstance(runner, Runner):
                    runner.is_for_training = False
                    player = TensorPlayer(runner, Acting(policy, 0, 0.0, None, ()), explore=False)
                    return Evaluation(_play_tensors(player, seed, epsilon, episodes, max_steps))
                runner.reset(seed)
                actions = ActionSource(
                    policy, runner.action_space, explore=False, count=runner.count
                )
                actions.generator = np.random.default_rng(derive_seed(seed, "actions"))
                words, chance = (
                    _words(policy, runner, vocabulary),
                    1.0 if policy is None else epsilon,
                )
                with actions.acting():
                    return Evaluation(_play(runner, actions, words, chance, episodes, max_steps))
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} in evaluation.") from None
        finally:
            if not is_open(env):
                runner.close()


def _statistics_for(
    policy: nn.Module | None, normalizers: Normalizing, was_open: bool
) -> Carried | None:
    """The policy's, or else those that an open environment has learnt."""
    if (carried := carried_by(policy)) is not None or policy is None:
        return carried
    own = normalizers.statistics()
    learning = [x for x in layers_of(own, "observations") if not x["is_fixed"]]
    for layer in learning:
        if not was_open or _scales_nothing(layer):
            raise InputError(
                f"The environment's {layer['name']} has learnt nothing, and this policy carries "
                "no statistics for it. A state dict does not hold them. Evaluate the policy that "
                "collected, a deepcopy of it, or an open environment that has the statistics."
            )
    return Carried(own) if learning else None


def _scales_nothing(layer: Layer) -> bool:
    if layer["scalings"] is None:
        return False
    scalings = [Scaling(*x) for x in layer["scalings"].values()]
    return all(np.allclose(x.mean, 0) and np.allclose(x.std, 1, atol=1e-3) for x in scalings)


def _words(policy: Any, runner: Runner, vocabulary: Vocabulary | None) -> Vocabulary:
    texts = {entry.key for entry in runner.entries if entry.kind == "text"}
    if vocabulary is None and policy is not None and texts & set(policy.in_keys):
        raise InputError(
            "The policy reads text, and without its vocabulary every word would be unknown. "
            "Pass vocabulary=collector.vocabulary."
        )
    return vocabulary or Vocabulary()


def _play(
    runner: Runner,
    actions: ActionSource,
    vocabulary: Vocabulary,
    epsilon: float,
    episodes: int,
    max_steps: int,
) -> list[Episode]:
    count = runner.count
    playing = list(range(count))  # The number of each environment's current episode.
    returns, lengths = [0.0] * count, [0] * count
    results: dict[int, Episode] = {}
    starts: dict[int, Arrays] = {}
    capped = 0
    while len(results) < episodes:
        WATCH.check()
        for number, shown in zip(playing, runner.observations, strict=True):
            starts.setdefault(number, shown)
        cut, observations = [], stack_observations(runner.entries, runner.observations, vocabulary)
        for index, step in enumerate(runner.step(actions.choose(observations, count, epsilon)[0])):
            if step is None:
                actions.forget(index)
                continue
            outcome, raw_reward, _ = step
            if done := outcome.terminated or outcome.truncated:
                actions.forget(index)
            if playing[index] >= episodes:
                continue
            returns[index] += raw_reward
            lengths[index] += 1
            if not math.isfinite(returns[index]):
                raise NonFiniteError("The reward is not finite")
            if done or lengths[index] >= max_steps:
                cut += [] if done else [index]
                results[playing[index]] = Episode(returns[index], lengths[index], outcome.success)
                playing[index], returns[index], lengths[index] = playing[index] + count, 0.0, 0
        if cut:
            capped += len(cut)
            runner.restart(cut)
            for index in cut:
                actions.forget(index)
    _warn_of_cap(capped, episodes, max_steps)
    _warn_of_twins([starts[number] for number in range(episodes)], count)
    return [results[number] for number in range(episodes)]


def _play_tensors(
    player: TensorPlayer, seed: int, epsilon: float, episodes: int, max_steps: int
) -> list[Episode]:
    """In rounds, each of one episode in every environment that is needed."""
    results: list[Episode] = []
    capped = 0
    while (needed := min(player.count, episodes - len(results))) > 0:
        player.start(derive_seed(seed, len(results)))
        firsts: dict[int, Episode] = {}
        with player.caller.acting():
            for _ in range(max_steps):
                WATCH.check()
                player.step(epsilon)
                firsts = {env: x for env, x in player.ended() if env < needed} | firsts
                if len(firsts) == needed:
                    break
        capped, cut = capped + needed - len(firsts), player.open_episodes()
        results += [firsts.get(env, cut[env]) for env in range(needed)]
    if not all(math.isfinite(episode.total_reward) for episode in results):
        raise NonFiniteError("The reward is not finite")
    _warn_of_cap(capped, episodes, max_steps)
    return results


def _warn_of_twins(starts: list[Arrays], count: int) -> None:
    """Of `count` copies that all go through one sequence of random starts."""

    def are_equal(some: list[Arrays]) -> bool:
        return all(all(map(np.array_equal, some[0], other)) for other in some[1:])

    rounds = [starts[first : first + count] for first in range(0, len(starts), count)]
    are_twins = all(map(are_equal, rounds)) and not are_equal(starts)
    if are_twins and len(starts) - len(rounds) >= _UNLIKELY:
        warnings.warn(
            f"All {count} copies of the environment began the same episodes, under different "
            "seeds. Evaluation then repeats a few, which training has probably played too. Draw "
            "from self.np_random, after super().reset(seed=seed).",
            stacklevel=4,
        )


def _warn_of_cap(capped: int, episodes: int, max_steps: int) -> None:
    if capped:
        warnings.warn(
            f"{capped} of {episodes} evaluation episodes were cut at the cap of {max_steps:,} "
            "steps. Raise max_steps, or give the environment a time limit.",
            stacklevel=4,
        )

"""Environments as people write them. Name one as env.id=tests.odd_envs:Class."""

import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space


class Scripted(gym.Env):
    """Five steps that pay 1. `observe`, `pay` and `tell` are functions of the step's number."""

    def __init__(self, space=None, actions=None, observe=None, pay=None, tell=None, length=5):
        self.observation_space = space or spaces.Box(-9, 9, (2,))
        self.action_space = actions or spaces.Box(-1, 1, (1,))
        self.observe = observe or (lambda t: self.observation_space.sample())
        self.pay, self.tell = pay or (lambda t: 1.0), tell or (lambda t: {})
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return (
            self.observe(self.t),
            self.pay(self.t),
            False,
            self.t == self.length,
            self.tell(self.t),
        )


def _bytes(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


_VECTOR = spaces.Box(-1, 1, (2,))
SPACES = {
    "gray": _bytes(40, 40),
    "float_image": spaces.Box(0, 1, (3, 40, 40)),
    "board": _bytes(6, 7, 12, high=1),
    "number_keys": spaces.Dict({0: _VECTOR, 1: _VECTOR}),
    "our_names": spaces.Dict(action=_VECTOR, reward=_VECTOR, next=spaces.Dict(done=_VECTOR)),
    "empty_entry": spaces.Dict(nothing=spaces.Box(0, 1, (0,)), state=_VECTOR),
    "float_instruction": spaces.Dict(instruction=spaces.Box(-1, 1, (4,)), state=_VECTOR),
}


class Sampled(Scripted):
    def __init__(self, space, discrete=False):
        super().__init__(SPACES[space], spaces.Discrete(2) if discrete else None)


class FixedAction(Scripted):
    def __init__(self):
        super().__init__(actions=spaces.Box(np.float32([-1, 0.5]), np.float32([1, 0.5])))


def _luck():
    return {"luck": np.random.random()}


class Handle(Scripted):
    """Neither its info nor its space can be pickled, and its cost starts as an integer."""

    def __init__(self):
        super().__init__(
            pay=lambda t: np.array([0.5]) if t % 2 else 1,
            tell=lambda t: {"lock": threading.Lock(), "cost": max(0, t - 1.01), **_luck()},
        )
        self.observation_space.describe = lambda: "a function, as MiniGrid's missions hold"
        # A simulator that it started would inherit this, and could not be terminated.
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_IGN


class Configured(Scripted):
    """It takes its options out of the dict that it is given."""

    def __init__(self, config):
        gain = config.pop("gain", 1)
        super().__init__(pay=lambda t: gain)


class Arguments(Scripted):
    given = None

    def __init__(self, value=None):
        Arguments.given = value
        super().__init__()


class Lever(gym.Env):
    """One step, which pays `prizes[action]`. Its reward and flag are arrays that reset clears."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, prizes=(0, 1)):
        self.prizes, self.reward, self.flag = prizes, np.zeros(1), np.zeros(1, bool)

    def reset(self, *, seed=None, options=None):
        self.reward[:] = self.flag[:] = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.reward[:], self.flag[:] = self.prizes[action], True
        return np.ones(1, np.float32), self.reward, self.flag, False, {}


class Board(Scripted):
    """Moves are 1 to 3, and the best that is legal pays most. An illegal one raises."""

    def __init__(self, mask_in="observation"):
        space = spaces.Dict(turn=spaces.Discrete(7), action_mask=spaces.MultiBinary(3))
        self.in_info = mask_in == "info"
        super().__init__(space["turn"] if self.in_info else space, spaces.Discrete(3, start=1))

    def _shown(self):
        mask = (np.arange(3) != self.t % 3).astype(np.int8)
        both = {"turn": self.t, "action_mask": mask}
        return (self.t, {"action_mask": mask}) if self.in_info else (both, {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._shown()

    def step(self, action):
        if action - 1 == self.t % 3:
            raise ValueError(f"illegal move {action}")
        self.t += 1
        observation, info = self._shown()
        return observation, float(action), self.t == 6, False, info


class Arm(Scripted):
    """Holds a port, which can be opened once."""

    is_open = False

    def __init__(self):
        if Arm.is_open:
            raise RuntimeError("the port is in use")
        Arm.is_open = True
        super().__init__(length=7)

    def close(self):
        Arm.is_open = False


class OneWorld(Scripted):
    """All instances drive one clock. Played alone, every episode returns 20."""

    clock = 0

    def reset(self, **options):
        OneWorld.clock = 0
        return super().reset(**options)

    def step(self, action):
        OneWorld.clock += 1
        return self.observe(0), 1.0, OneWorld.clock >= 20, False, {}


class Curriculum(Scripted):
    """Its rewards grow over all episodes, and nothing that it shows says so."""

    def __init__(self):
        self.steps = iter(range(10**6))
        super().__init__(pay=lambda t: next(self.steps) / 100)


class FourValues(Scripted):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class NoSeed(Scripted):
    def reset(self):
        return self.observation_space.sample()


class Breaks(Scripted):
    """Raises at its `at`-th step while the file `while_exists` is there."""

    def __init__(self, at, while_exists, error="ValueError"):
        super().__init__(length=7)
        self.at, self.steps, self.file, self.error = at, 0, while_exists, error

    def step(self, action):
        self.steps += 1
        if self.steps == self.at and Path(self.file).exists():
            raise {"ValueError": ValueError, "OSError": OSError}[self.error]("the link is down")
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class Walk(gym.Env):
    """A goal on a line. At step 3 it bumps, which costs 10, and only then does info say so."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))

    def _shown(self):
        place = np.float32([self.t])
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([-5])}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._shown(), {}

    def step(self, action):
        self.t += 1
        shown, info = self._shown(), self.tell()
        return shown, self.pay(shown, info), False, self.t == 5, info

    def tell(self):
        return {"bump": True} if self.t == 3 else {}

    def pay(self, shown, info):
        return self.compute_reward(shown["achieved_goal"], shown["desired_goal"], info)

    def compute_reward(self, achieved, desired, info):
        return -float(achieved[0] != desired[0]) - 10 * info.get("bump", False)


class BlockedWalk(Walk):
    def _shown(self):
        return super()._shown() | {"achieved_goal": np.float32([min(self.t, 2)])}


class NestedWalk(Walk):
    def tell(self):
        return {"costs": {"bump": 10.0 * (self.t == 3)}}

    def compute_reward(self, achieved, desired, info):
        return -float(achieved[0] != desired[0]) - info["costs"]["bump"]


class BatchWalk(Walk):
    """compute_reward takes only batches. compute_terminated is declared, and not written."""

    def pay(self, shown, info):
        goals = shown["achieved_goal"][None], shown["desired_goal"][None]
        return self.compute_reward(*goals, [info])[0]

    def compute_reward(self, achieved, desired, infos):
        bumps = np.array([info.get("bump", False) for info in infos])
        return -(achieved != desired).any(axis=1).astype(float) - 10 * bumps

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class FinedWalk(Walk):
    """step takes off the cost, and compute_reward does not know of it."""

    def pay(self, shown, info):
        return super().pay(shown, info) - 10 * (self.t == 3)

    def compute_reward(self, achieved, desired, info):
        return -float(achieved[0] != desired[0])


class WordyWalk(Walk):
    """Info says what happened in words, beside things that nobody could store."""

    def tell(self):
        event = "Bump_3!" if self.t == 3 else "bump 3"
        return {"sim": {"event": event, "lock": threading.Lock(), "contact": None}}

    def compute_reward(self, achieved, desired, info):
        return -float(achieved[0] != desired[0]) - 10 * (info["sim"]["event"] == "Bump_3!")


class CarefulWalk(Walk):
    """A goal counts unless it is reached with a bump. Only then does it look at info."""

    def compute_reward(self, achieved, desired, info):
        return float(achieved[0] == desired[0] and not info.get("bump")) - 1


class ToldWalk(Walk):
    """Its reward is a distance that info holds, to the goal of that time."""

    def tell(self):
        return {"distance": self.t + 5}

    def compute_reward(self, achieved, desired, info):
        return -info["distance"]


class InPlaceWalk(Walk):
    def pay(self, shown, info):
        return self.compute_reward(shown["achieved_goal"].copy(), shown["desired_goal"], info)

    def compute_reward(self, achieved, desired, info):
        achieved -= desired
        return -float(achieved.item() != 0) - 10 * info.get("bump", False)


class MaskedWalk(Walk):
    """Only the last of its moves is legal."""

    action_space = spaces.Discrete(50)

    def reset(self, **options):
        return super().reset(**options)[0], self.tell()

    def step(self, action):
        assert action == 49
        return super().step(action)

    def tell(self):
        return {**super().tell(), "action_mask": np.arange(50) == 49}


class Counters(gym.vector.VectorEnv):
    """Counter i ends at i + 2 and restarts in the same step. It writes into the same arrays."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Tuple([spaces.Box(0, 9, (1,)), spaces.Discrete(9)])
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, final="final_obs"):
        self.num_envs, self.final, self.t = num_envs, final, np.zeros(num_envs, int)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.t[:] = 0
        return (self.t[:, None], self.t), {}

    def step(self, actions):
        self.t += 1
        last, ended = self.t.copy(), self.t == np.arange(self.num_envs) + 2
        self.t[ended] = 0
        info = {self.final: (last[:, None], last), "success": ended, "wind": 0.5, 7: np.zeros(1)}
        return (self.t[:, None], self.t), last[:, None], ended, np.zeros_like(ended), info


def counters(num_envs):
    """Without the metadata that says when it resets."""
    env = Counters(num_envs)
    env.metadata = {}
    return env


class Reusing(gym.Env):
    """Plays the samples of a space, written into the same arrays each time."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space):
        self.observation_space, self.reward, self.held = space, np.zeros(1), space.sample()

    def _write(self, old, new):
        if isinstance(new, dict):
            old.update({key: self._write(old[key], new[key]) for key in new})
        elif isinstance(new, tuple):
            return tuple(map(self._write, old, new))
        elif isinstance(new, np.ndarray):
            old[...] = new
        else:
            return new
        return old

    def _show(self):
        self.held = self._write(self.held, sample_at(self.observation_space, self.t))
        self.reward[:] = self.t
        return self.held

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._show(), {}

    def step(self, action):
        self.t += 1
        return self._show(), self.reward, self.t == 3, False, {}


def sample_at(space, step):
    space.seed(step)
    return space.sample()


def pendulum(g):
    return gym.make("Pendulum-v1", g=g)


class Stacked(gym.Env):
    """Three colour frames, with both of those axes last."""

    observation_space = gym.spaces.Box(0, 255, (6, 6, 3, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(6, 6, 3, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), True, False, {}

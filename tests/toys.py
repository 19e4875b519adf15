"""Tiny environments with known answers."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its step number and pays 1."""

    def __init__(
        self, limit=3, terminates=False, dtype="float32", action_space=None, reuses_arrays=False
    ):
        self.limit, self.terminates, self.seen = limit, terminates, []
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.action_space = action_space or spaces.Box(-0.1, 0.1, (1,), dtype)
        self.buffer, self.reuses_arrays = np.zeros(1, dtype), reuses_arrays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer = self.buffer if self.reuses_arrays else self.buffer.copy()
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.seen.append(action)
        self.buffer = self.buffer if self.reuses_arrays else self.buffer.copy()
        self.buffer += 1
        over = bool(self.buffer[0] == self.limit)
        info = {"count": int(self.buffer[0])}
        return self.buffer, 1.0, over and self.terminates, over and not self.terminates, info


class Faulty(Counter):
    """Goes wrong once it has been stepped `at` times."""

    def __init__(self, fault, at):
        super().__init__(limit=7)
        self.fault, self.at = fault, at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if len(self.seen) >= self.at:
            if self.fault == "crash":
                os._exit(1)
            if self.fault == "raise":
                raise ValueError("the simulator broke")
            observation = observation * np.nan if self.fault == "observation" else observation
            reward = {"reward": np.inf, "loss": 1e30}.get(self.fault, reward)
        return observation, reward, *rest


class Mimic(gym.Env):
    """One step, which pays for an action near the observation. Random play scores -0.83."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1.5, 1.5, (1,))

    def __init__(self):  # TorchRL learns from this signature's error that there is no frameskip.
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        return self.target, -abs(float(action[0] - self.target[0])), True, False, {}


class PointGoal(gym.Env):
    """Walk to a point in the plane, for -1 a step until it is reached."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        {key: spaces.Box(-3, 3, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-0.6, 0.6, (2, 2)).astype(np.float32)
        return self._observation(), {}

    def step(self, action):
        self.point = self.point + 0.25 * action
        reward = float(self.compute_reward(self.point, self.goal, {}))
        return self._observation(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.15).astype(np.float32)

    def _observation(self):
        entries = {
            "observation": self.point,
            "achieved_goal": self.point,
            "desired_goal": self.goal,
        }
        return {key: value.copy() for key, value in entries.items()}


class Talker(Counter):
    """Gives the next of its instructions at each step."""

    def __init__(self, texts):
        super().__init__(limit=len(texts) - 1)
        self.texts = texts
        self.observation_space = spaces.Dict(state=self.observation_space, order=spaces.Text(99))

    def reset(self, **options):
        return {"state": super().reset(**options)[0], "order": self.texts[0]}, {}

    def step(self, action):
        state, *rest = super().step(action)
        return {"state": state, "order": self.texts[int(state[0])]}, *rest


class Signpost(gym.Env):
    """One step, which pays for going the way that the words say. Ignoring them scores 0."""

    observation_space = spaces.Dict(place=spaces.Box(-1, 1, (1,)), order=spaces.Text(9))
    action_space = spaces.Box(-1, 1, (1,))
    orders = {-1: "go left", 1: "go right"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way = int(self.np_random.choice([-1, 1]))
        return {"place": np.zeros(1, np.float32), "order": self.orders[self.way]}, {}

    def step(self, action):
        reward = float(action[0]) * self.way
        info = {"is_success": reward > 0}
        if reward <= 0:
            info["hindsight_instruction"] = self.orders[-self.way]
        return {"place": np.sign(action), "order": self.orders[self.way]}, reward, True, False, info


for env in (Counter, Faulty, Mimic, Signpost):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)
gym.register("PointGoal-v0", PointGoal, max_episode_steps=10)


class Cue(gym.Env):
    """The first step shows a side. Eight steps later, going that way pays 1, and the other -1."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.side, 0]), {}

    def step(self, action):
        way, self.time = 2 * action - 1 if np.ndim(action) == 0 else action[0], self.time + 1
        is_last = self.time == 9
        return np.float32([0, self.time / 9]), float(way * self.side * is_last), is_last, False, {}


class Corridor(gym.Env):
    """Only the far end pays, which chance does not reach in time. Going right costs a little."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.place, self.time = np.zeros(1, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = np.maximum(self.place + np.float32(action) / 6, 0), self.time + 1
        is_there = bool(self.place[0] >= 1)
        reward = is_there - 0.01 * float(action[0])
        return self.place, reward, is_there, self.time == 12, {"is_success": is_there}


class Lamp(gym.Env):
    """A lamp is lit on the left or the right, and pushing towards it pays. It renders 20 x 40."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(self, render_mode=None, sees="state", length=7):
        self.render_mode, self.sees, self.length = render_mode, sees, length
        self.action_space, picture = (
            spaces.Box(-1, 1, (1,)),
            spaces.Box(0, 255, (20, 40, 3), np.uint8),
        )
        self.observation_space = {
            "state": self.action_space,
            "pixels": picture,
            "cameras": spaces.Dict(
                front=picture, rear=spaces.Dict(view=picture), clock=spaces.Box(0, 999)
            ),
            "orders": spaces.Dict(side=self.action_space, order=spaces.Text(99)),
        }[sees]

    def render(self):
        picture = np.full((20, 40, 3), self.time % 100, np.uint8)
        picture[:, 10 + 10 * self.side :][:, :20, 0] = 255
        picture[0, 0, 1:] = self.speck
        return picture

    def _shown(self):
        self.side, self.speck = self.np_random.choice([-1, 1]), self.np_random.integers(256, size=2)
        side, picture = np.array([self.side], np.float32), self.render()
        cameras = {
            "front": picture,
            "rear": {"view": picture[::-1]},
            "clock": np.full(1, self.time),
        }
        orders = {"side": side, "order": "Push left!" if self.side < 0 else "Push right!"}
        return {"state": side, "pixels": picture, "cameras": cameras, "orders": orders}[self.sees]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._shown(), {}

    def step(self, action):
        reward, self.time = float(action[0] * self.side), self.time + 1
        return self._shown(), reward, False, self.time == self.length, {}

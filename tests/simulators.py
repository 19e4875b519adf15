"""The simulator of `tensor_envs`, behind the interfaces of real ones, with their quirks."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict

from tests.tensor_envs import Native, Simulator, Vector

STATE = Vector.single_observation_space
UNBOUNDED = gym.spaces.Box(-np.inf, np.inf, (1,))


class IsaacLab(gym.Env):
    """A batch that is no VectorEnv. It reuses its extras, so an old final_obs stays there."""

    is_vector_env = True
    single_observation_space = gym.spaces.Dict(policy=STATE, critic=STATE)
    single_action_space = UNBOUNDED

    def __init__(self, num_envs, compute_final_obs=True, device="cpu"):
        self.num_envs, self.simulator = num_envs, Simulator(num_envs, device)
        self.extras, self.compute_final_obs = {}, compute_final_obs
        self.action_space = gym.vector.utils.batch_space(UNBOUNDED, num_envs)
        self.observation_space = gym.vector.utils.batch_space(STATE, num_envs)

    def groups(self):
        return {"policy": self.simulator.state, "critic": 100 * self.simulator.state}

    def reset(self, seed=None, options=None):
        self.simulator.reset()
        return self.groups(), self.extras

    def step(self, action):
        _, reward, terminated, truncated = self.simulator.step(action)
        if self.compute_final_obs and (terminated | truncated).any():
            self.extras["final_obs"] = {name: x.clone() for name, x in self.groups().items()}
        self.simulator.reset(terminated | truncated)
        return self.groups(), reward, terminated, truncated, self.extras


class OpensOnce(IsaacLab):
    made = 0
    played = []
    """The steps after each reset."""

    def __init__(self, num_envs):
        if OpensOnce.made:
            raise RuntimeError("Simulation context already exists.")
        OpensOnce.made += 1
        super().__init__(num_envs)

    def reset(self, seed=None, options=None):
        OpensOnce.played.append(0)
        return super().reset()

    def step(self, action):
        OpensOnce.played[-1] += 1
        return super().step(action)


class RslRl:
    """No spaces, no reset, and four values from a step."""

    num_actions, max_episode_length = 1, 9

    def __init__(self, num_envs):
        self.num_envs, self.env, self.extras = num_envs, IsaacLab(num_envs, False), {}
        self.env.reset()

    @property
    def episode_length_buf(self):
        return self.env.simulator.state[:, 0].long()

    @episode_length_buf.setter
    def episode_length_buf(self, lengths):
        self.env.simulator.state[:, 0] = lengths

    def get_observations(self):
        return TensorDict(self.env.groups(), [self.num_envs])

    def step(self, actions):
        _, reward, terminated, truncated, _ = self.env.step(actions)
        if (terminated | truncated).any():
            self.extras["time_outs"] = truncated.float()
        return self.get_observations(), reward, (terminated | truncated).long(), self.extras


class ManiSkill(Vector):
    """It gives every row's last observation, and only at a step with an ending."""

    def __init__(self, num_envs, max_episode_steps):
        super().__init__(num_envs)

    def step(self, action):
        *step, info = super().step(action)
        last = info.pop("final_obs")
        return *step, {"final_observation": last, "final_info": info} if any(
            step[2] | step[3]
        ) else info


gym.register(
    "tests/ManiSkill-v0",
    vector_entry_point=ManiSkill,
    max_episode_steps=50,
    additional_wrappers=[gym.envs.registration.WrapperSpec("Limit", "unused:Limit", {})],
)


class Undeclared(Vector):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.metadata = {}

    def step(self, action):
        *step, info = super().step(action)
        return *step, info if any(step[2] | step[3]) else {}


class Foreign:
    """An array of another library, as JAX's are."""

    def __init__(self, tensor):
        self.values = tensor.numpy().copy()

    def __array__(self, dtype=None, copy=None):
        return self.values


class InForeignArrays(Vector):
    def __init__(self, num_envs, mode="SAME_STEP", gives_last=True):
        super().__init__(num_envs, mode=mode)
        self.observation_space = gym.vector.utils.batch_space(STATE, num_envs)
        self.gives_last = gives_last

    def reset(self, *, seed=None, options=None):
        return Foreign(super().reset()[0]), {}

    def step(self, action):
        *step, info = super().step(torch.as_tensor(action))
        if self.mode == "NEXT_STEP":
            step[1] = step[1] * (step[0][:, 0] > 0)
        return *map(Foreign, step), {k: Foreign(x) for k, x in info.items() if self.gives_last}


class OwnSpec(Vector):
    """Like envpool's, it keeps its configuration in `spec`."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.spec = {"observations": STATE}

    single_observation_space = property(lambda self: self.spec["observations"])


class Playground(Native):
    """A reset restarts all copies, whatever the mask says."""

    def _reset(self, tensordict):
        return super()._reset(None)


class IgnoresResetMask(Vector):
    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, "DISABLED")
        assert self.metadata["autoreset_mode"] == AutoresetMode.DISABLED

    def reset(self, *, seed=None, options=None):
        return super().reset()


class Genesis(Native):
    """All copies share one count of steps, which any reset zeroes."""

    current_step = 0

    def _reset(self, tensordict):
        self.current_step = 0
        return super()._reset(tensordict)

    def _step(self, tensordict):
        self.current_step += 1
        step = super()._step(tensordict)
        never = torch.zeros_like(step["terminated"])
        return step.update({"terminated": never, "truncated": never | (self.current_step >= 3)})


class IsaacLabInTorchRL(Native):
    """It has reset by itself, gives NaN for the last observation, and ignores a masked reset."""

    def _reset(self, tensordict):
        if tensordict is None or "_reset" not in tensordict:
            return super()._reset(None)
        return TensorDict(observation=self.simulator.state.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        step = super()._step(tensordict).clone()
        done = step["terminated"] | step["truncated"]
        self.simulator.reset(done[:, 0])
        return step.set("observation", step["observation"].masked_fill(done, torch.nan))

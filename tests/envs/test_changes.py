"""Each change to an environment shows in what the simulator does."""

import gymnasium as gym
import numpy as np
import pytest

from trl_components.envs import change_env, make_env
from trl_components.errors import InputError
from trl_components.settings import ContinualSettings
from trl_components.settings.loading import load_settings
from trl_components.settings.sources import CONFIGS


def moved(env_id, changes, *, height=0.0, speed=0.0, steps=1, torque=0.0):
    """The velocities after some steps from the rest pose."""
    env = change_env(make_env(env_id), **changes)
    env.reset(seed=0)
    robot = env.unwrapped
    position, velocity = robot.init_qpos.copy(), np.zeros_like(robot.init_qvel)
    position[1 if "Cheetah" in env_id else 2] += height
    velocity[0] = speed
    robot.set_state(position, velocity)
    for _ in range(steps):
        env.step(np.full(env.action_space.shape, torque, np.float32))
    return robot.data.qvel.copy()


@pytest.mark.parametrize("factor", [0.15, 1.5])
def test_gravity_scales_a_free_fall(factor):
    assert moved("HalfCheetah-v5", {"gravity": factor}, height=5)[1] == pytest.approx(
        -9.81 * factor * 0.05, rel=1e-3
    )


@pytest.mark.parametrize(("env_id", "height"), [("HalfCheetah-v5", -0.1), ("Ant-v5", -0.2)])
def test_less_friction_slides_further(env_id, height):
    usual, slippery = (
        moved(env_id, {"friction": f}, height=height, speed=4, steps=8)[0] for f in (1, 0.4)
    )
    assert slippery > usual + 0.2


@pytest.mark.parametrize(
    ("env_id", "mass", "joints"),
    [
        ("HalfCheetah-v5", {"bfoot": 1.5, "ffoot": 1.5}, [5, 8]),
        ("HalfCheetah-v5", {"torso": 4}, [2]),
        ("Ant-v5", {"*ankle*": 1.5}, [7, 9, 11, 13]),
        ("Humanoid-v5", {"left_shin": 2, "right_shin": 2}, [12, 16]),
    ],
)
def test_heavier_parts_are_slower_to_move(env_id, mass, joints):
    def response(changes):
        env = change_env(make_env(env_id), **changes).unwrapped
        return (
            env.model.dof_invweight0[joints],
            env.model.body_mass.copy(),
            env.model.body_inertia.copy(),
        )

    usual, heavy = response({}), response({"mass": mass})
    assert (heavy[0] < usual[0]).all()  # The acceleration that a unit force gives.
    changed = heavy[1] != usual[1]
    assert changed.sum() == len(joints)
    np.testing.assert_allclose(heavy[2][changed], usual[2][changed] * next(iter(mass.values())))
    assert not np.allclose(*(moved(env_id, c, height=5, torque=0.3) for c in ({}, {"mass": mass})))


def test_negated_and_zeroed_actions():
    assert (
        moved("Ant-v5", {"negate_actions": "all"}, torque=0.5) == moved("Ant-v5", {}, torque=-0.5)
    ).all()
    env = change_env(make_env("Ant-v5"), zero_actions=[2, 3, 4, 5])
    env.reset(seed=0)
    env.step(np.ones(8, np.float32))
    assert env.unwrapped.data.ctrl.tolist() == [1, 1, 0, 0, 0, 0, 1, 1]


def test_negated_and_zeroed_observations():
    changed = change_env(make_env("Pendulum-v1"), negate_observations=[2], zero_observations=[0])
    assert (changed.reset(seed=0)[0] == make_env("Pendulum-v1").reset(seed=0)[0] * [0, 1, -1]).all()


def test_an_unknown_body_is_named():
    with pytest.raises(InputError, match="Did you mean 'torso'"):
        change_env(make_env("HalfCheetah-v5"), mass={"torzo": 2})


@pytest.mark.parametrize(
    "name", sorted(file.stem for file in (CONFIGS / "scenario").glob("*.yaml"))
)
def test_every_scenario_builds(name):
    cfg = load_settings(ContinualSettings, {"scenario": name})
    shapes = {cfg.env_factory(task)().reset(seed=0)[0].shape for task in range(len(cfg.tasks))}
    assert len(shapes) == 1 and len(cfg.tasks) == {"pendulum": 3, "humanoid": 4}.get(name, 8)


def test_an_action_is_negated_about_the_middle_of_its_bounds():
    valve = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(1))
    assert change_env(valve, negate_actions="all").action(np.float32([0.25])) == 0.75

"""Pictures of Gymnasium's MuJoCo tasks, which need OpenGL and so a process of their own."""

import ctypes.util
import os
import subprocess
import sys

import pytest

SCRIPT = """
import gc
import numpy as np
from trl_components.envs import make_env
from trl_components.envs.mujoco_views import follow_body

def opened(name, seed):
    env = make_env(name, render_mode="rgb_array", width=32, height=32)
    env.reset(seed=seed)
    follow_body(env)
    env.render()
    return env

def seen(env, x=0.0):
    model = env.unwrapped.model
    env.unwrapped.set_state(model.qpos0 + x * np.eye(model.nq)[0], np.zeros(model.nv))
    return env.render().astype(int)

first = opened("Reacher-v5", 0)
alone = seen(first)
second = opened("Reacher-v5", 1)
assert alone.any() and (seen(first) == alone).all() and (seen(second) == alone).all()
second.close()
assert (seen(first) == alone).all()
del second
gc.collect()
assert (seen(first) == alone).all()

runner = opened("HalfCheetah-v5", 0)
far = seen(runner, 30.0)
runner.unwrapped.model.geom_rgba[1:, 3] = 0
assert (seen(runner, 30.0) != far).any()
"""


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="Rendering needs libegl1.")
def test_instances_show_the_same_and_the_body_stays_in_view():
    headless = {**os.environ, "MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=headless, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

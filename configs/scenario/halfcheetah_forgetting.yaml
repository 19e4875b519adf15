# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: HalfCheetah-v5}
total_steps: 1000000
tasks:
  - &task0 {name: hugefoot, mass: {bfoot: 1.5, ffoot: 1.5}}
  - &task1 {name: moon, gravity: 0.15}
  - &task2 {name: carry, mass: {torso: 4}}
  - &task3 {name: rainfall, friction: 0.4}
  - *task0
  - *task1
  - *task2
  - *task3

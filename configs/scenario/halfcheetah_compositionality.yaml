# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: HalfCheetah-v5}
total_steps: 1000000
tasks:
  - &task0 {name: tinyfoot, mass: {bfoot: 0.5, ffoot: 0.5}}
  - &task1 {name: moon, gravity: 0.15}
  - &task2 {name: carry + hugegravity, mass: {torso: 4}, gravity: 1.5}
  - &task3 {name: tinyfoot + moon, mass: {bfoot: 0.5, ffoot: 0.5}, gravity: 0.15}
  - *task0
  - *task1
  - *task2
  - *task3

# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: HalfCheetah-v5}
total_steps: 1000000
tasks:
  - &task0 {name: normal}
  - &task1 {name: inverted, negate_actions: all}
  - &task2 {name: normal}
  - &task3 {name: inverted, negate_actions: all}
  - *task0
  - *task1
  - *task2
  - *task3

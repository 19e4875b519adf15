# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: Ant-v5}
total_steps: 1000000
tasks:
  - &task0 {name: diagonal 1, zero_actions: [2, 3, 6, 7]}
  - &task1 {name: diagonal 2, zero_actions: [0, 1, 4, 5]}
  - &task2 {name: forefeet, zero_actions: [2, 3, 4, 5]}
  - &task3 {name: backfeet, zero_actions: [0, 1, 6, 7]}
  - *task0
  - *task1
  - *task2
  - *task3

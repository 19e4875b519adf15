# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: Ant-v5}
total_steps: 1000000
tasks:
  - &task0 {name: hard 1, zero_actions: [0, 1, 4, 5, 6, 7]}
  - &task1 {name: hard 2, zero_actions: [0, 1, 2, 3, 6, 7]}
  - &task2 {name: forefeet, zero_actions: [2, 3, 4, 5]}
  - &task3 {name: backfeet, zero_actions: [0, 1, 6, 7]}
  - *task0
  - *task1
  - *task2
  - *task3

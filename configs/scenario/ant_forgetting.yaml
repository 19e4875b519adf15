# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo, played twice.
env: {id: Ant-v5}
total_steps: 1000000
tasks:
  - &task0 {name: normal}
  - &task1 {name: hugefoot, mass: {"*ankle*": 1.5}}
  - &task2 {name: rainfall, friction: 0.375}
  - &task3 {name: moon, gravity: 0.7}
  - *task0
  - *task1
  - *task2
  - *task3

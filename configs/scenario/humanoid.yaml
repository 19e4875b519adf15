# After SaLinA's scenario (Gaya et al. 2023), on MuJoCo.
env: {id: Humanoid-v5}
total_steps: 2000000
tasks:
  - {name: normal}
  - {name: moon, gravity: 0.15}
  - {name: carry, mass: {torso: 4, lwaist: 4}}
  - {name: tinyfoot, mass: {left_shin: 0.5, right_shin: 0.5}}

defaults: [sac, her, _self_]

env: {id: FetchReach-v4}
gamma: 0.95
normalize: true
alpha: {init: 0.2}
eval: {episodes: 20}

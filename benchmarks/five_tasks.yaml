# The returns of random play, and of TD3 after a million steps, as SimbaV2's authors give them.
HalfCheetah-v4: [-289.4, 10574]
Hopper-v4: [18.8, 3226]
Walker2d-v4: [2.8, 3946]
Ant-v4: [-70.3, 3942]
Humanoid-v4: [120.4, 5165]

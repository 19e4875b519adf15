# Auxiliary losses on an image encoder. Each is multiplied by the coefficient and its own weight.
auxiliary:
  coefficient: 1.0
  future: 0.0           # predict the features of the next observation
  reward: 0.0           # predict the reward
  byol: 0.0             # match the features of two shifted views
  autoencoder: 0.0      # reconstruct the image
  rotation: 0.0         # tell by how much the image was turned
  shift: null           # the largest random shift; null: 4 pixels, or 1 on a small board
  shift_main: false     # also shift what the main loss sees (DrQ)
  intensity: 0.0        # with shift_main, the deviation of a random factor on their brightness

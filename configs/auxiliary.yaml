# Auxiliary losses on an image encoder. Each is multiplied by the coefficient and its own weight.
auxiliary:
  coefficient: 1.0
  future: 0.0
  reward: 0.0
  byol: 0.0
  autoencoder: 0.0
  rotation: 0.0
  shift: null           # the largest random shift; null: 4 pixels, or 1 on a small board
  shift_main: false     # also shift what the main loss sees (DrQ)

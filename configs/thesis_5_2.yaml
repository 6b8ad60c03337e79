# Experiment 5.2 of Grasso (2020): one step ahead, on the fine roll. See docs/reproduction.md.
#   python -m nmp_jax.train --config=thesis_5_2
extends: thesis_feedforward
data:
  source: piano_midi
  keys: 88
  downsample: 1
  window: 1
  transpose: 0

# Experiment 5.4 of Grasso (2020): quaver steps, without and with transposition.
#   python -m nmp_jax.sweep --config=thesis_5_4
extends: thesis_feedforward
data:
  source: piano_midi
  keys: 88
sweep:
  sampler: grid
  group_by: data.transpose
  space:
    data.transpose: [0, 5]

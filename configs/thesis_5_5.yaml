# Experiment 5.5 of Grasso (2020): each keyboard on each corpus.
#   python -m nmp_jax.sweep --config=thesis_5_5
extends: thesis_feedforward
sweep:
  sampler: grid
  space:
    data.keys: [88, 64, 49]
    data.source: [piano_midi, nottingham, jsb]

# The LSTM on each corpus, for experiments 5.6 to 5.8 of Grasso (2020).
#   python -m nmp_jax.sweep --config=thesis_5_7
extends: thesis_lstm
sweep:
  sampler: grid
  space:
    data.source: [piano_midi, nottingham, jsb]

# The feedforward network on each corpus: the other filler of experiments 5.7 and 5.8.
#   python -m nmp_jax.sweep --config=thesis_5_8
extends: thesis_feedforward
sweep:
  sampler: grid
  space:
    data.source: [piano_midi, nottingham, jsb]

# The thesis's LSTM, set to learn Bach's chorales quickly on two cores. It needs no network.
#   python -m nmp_jax.train --config=quickstart
extends: thesis_lstm
model:
  output_bias: -3 # about one key in twenty sounds, so start from there
data:
  source: chorales
train:
  epochs: 20
  batch_size: 8
  learning_rate: 5e-3

# The feedforward network of Grasso (2020): 33,472 parameters, on batches of 64 single windows.
#   python -m nmp_jax.train --config=thesis_feedforward --data=jsb
model:
  name: feedforward
  units: 32
data:
  source: jsb
  keys: 64
  downsample: 12
  window: 10
  run_length: 1
  transpose: 5
train:
  epochs: 20
  seed: 0
  batch_size: 64
  learning_rate: 1e-3

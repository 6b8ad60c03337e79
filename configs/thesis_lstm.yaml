# The LSTM of Grasso (2020): 128 units, 443,584 parameters. docs/gap_filling.md has its scores.
#   python -m nmp_jax.train --config=thesis_lstm --data=jsb
model:
  name: recurrent
  cell: lstm
  units: 128
  bottleneck: 64
data:
  source: jsb
  keys: 64
  downsample: 12
  window: 10
  run_length: 100
  transpose: 5
train:
  epochs: 500
  seed: 0
  batch_size: 64
  learning_rate: 1e-3

# Echo at a size that trains in minutes on a CPU. docs/echo.md has its scores.
#   python -m nmp_jax.train --config=echo_small --data=piano_midi
extends: echo
model:
  units: 32
  layers: 3
data:
  stride: 4
train:
  max_steps: 4000
  batch_size: 8
  learning_rate: 2e-2
  schedule_steps: 4000
  weight_decay: 0.02
  dropout: 0
  validate_steps: 1000

# Echo at full size, for an accelerator. docs/echo.md describes it.
#   python -m nmp_jax.train --config=echo --data=piano_midi
model:
  name: echo
  cell: gru
  units: 96
  layers: 4
  memory: 1024
data:
  source: piano_midi
  keys: 64
  downsample: 12
  window: 10
  run_length: 64
  transpose: 5
train:
  epochs: 10000
  max_steps: 4000
  seed: 0
  batch_size: 32
  learning_rate: 3e-3
  schedule: linear
  schedule_steps: 4000
  warmup_steps: 50
  weight_decay: 0.1
  dropout: 0.1
  clip_norm: 1
  validate_steps: 250

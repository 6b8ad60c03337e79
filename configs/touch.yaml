# Touch, which reads notes in any metre or none. docs/dynamics.md has its scores.
#   python -m nmp_jax.train --config=touch
model:
  name: touch
  task: dynamics
  cell: gru
  units: 48
  layers: 3
data:
  source: piano_dataset
  only_four_four: false
  run_length: 192 # notes
  transpose: 3
train:
  epochs: 1000
  max_steps: 2000
  seed: 0
  batch_size: 16
  learning_rate: 4e-3
  schedule: linear
  schedule_steps: 2000
  warmup_steps: 100
  weight_decay: 0.05
  dropout: 0.0
  validate_steps: 1000

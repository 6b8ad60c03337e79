# Echo on the clock, which trains the bundled echo_live. docs/concealing.md has its scores.
#   python -m nmp_jax.train --config=echo_live
extends: echo_small
model:
  memory: 4096
data:
  source: piano_dataset
  keys: 88
  step_ms: 50
  window: 20
  run_length: 256
  stride: 8
  lost_share: 0.04
train:
  max_steps: 9000
  learning_rate: 5e-3
  schedule_steps: 9000
  validate_steps: 3000

# The small Echo on the next-frame benchmark, whose likelihoods are in docs/echo.md.
#   python -m nmp_jax.train --config=echo_next_frame --data=JSB_Chorales.mat
extends: echo_small
data:
  keys: 88
  window: 1
  run_length: 32
  stride: 2
train:
  max_steps: 3000
  schedule_steps: 3000
  validate_steps: 1500
  validate_windows: 20000

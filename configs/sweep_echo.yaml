# The sweep that chose echo_small's learning rate and weight decay.
#   python -m nmp_jax.sweep --config=sweep_echo
extends: echo_small
data:
  source: jsb
train:
  max_steps: 1200
  schedule_steps: 1200
  validate_steps: 1200
sweep:
  sampler: random
  trials: 9
  prune: false
  space:
    train.learning_rate: {low: 2e-3, high: 3e-2, log: true}
    train.weight_decay: {low: 3e-3, high: 0.3, log: true}

# A first sweep, for two cores: 18 short trials of the thesis's LSTM on the chorales.
#   python -m nmp_jax.sweep --config=sweep_quickstart
extends: quickstart
train:
  epochs: 9
sweep:
  sampler: random
  trials: 18
  objective: loss
  space:
    train.learning_rate: {low: 1e-3, high: 3e-2, log: true}
    train.weight_decay: {low: 1e-4, high: 1e-1, log: true}
    data.transpose: [0, 2, 5]

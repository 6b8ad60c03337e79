# Experiment 5.3 of Grasso (2020): ten steps ahead, on the fine roll.
#   python -m nmp_jax.train --config=thesis_5_3
extends: thesis_5_2
data:
  window: 10

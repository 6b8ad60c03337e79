# Experiment 5.2 of Grasso (2020) with its larger batches.
#   python -m nmp_jax.sweep --config=thesis_5_2_batches
extends: thesis_5_2
sweep:
  sampler: grid
  group_by: train.batch_size
  space:
    train.batch_size: [512, 4096, 20480]

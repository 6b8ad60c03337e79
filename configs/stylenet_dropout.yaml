# Malik and Ek's (2017) comparison of dropout: keeping 0.8, and keeping 0.5, which underfitted.
#   python -m nmp_jax.sweep --config=stylenet_dropout
extends: stylenet
sweep:
  sampler: grid
  group_by: train.dropout
  space:
    train.dropout: [0.2, 0.5]

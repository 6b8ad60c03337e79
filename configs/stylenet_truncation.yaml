# Malik and Ek's (2017) comparison of truncation: chunks of 200 steps, and of 256 bars, which is
# the whole of most pieces.
#   python -m nmp_jax.sweep --config=stylenet_truncation
extends: stylenet
sweep:
  sampler: grid
  group_by: data.run_length
  space:
    data.run_length: [200, 4096]

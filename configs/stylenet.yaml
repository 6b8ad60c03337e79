# StyleNet as Malik and Ek (2017) describe it: 3,292,784 parameters for two genres.
# docs/dynamics.md has its scores.
#   python -m nmp_jax.train --config=stylenet
model:
  name: stylenet
  units: 176
  layers: 3
data:
  source: piano_dataset
  run_length: 200 # semiquavers in a chunk
  transpose: 0
train:
  epochs: 160
  seed: 0
  batch_size: 8 # pieces of one genre
  learning_rate: 1e-3
  adam_epsilon: 1e-8
  clip_norm: 10
  dropout: 0.2 # the paper's 0.8 is the share that is kept

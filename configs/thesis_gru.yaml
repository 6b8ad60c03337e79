# The GRU of Grasso (2020): 128 units, 345,536 parameters.
#   python -m nmp_jax.train --config=thesis_gru --data=jsb
extends: thesis_lstm
model:
  cell: gru

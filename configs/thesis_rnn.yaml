# The simple RNN of Grasso (2020): 128 units, 148,288 parameters.
#   python -m nmp_jax.train --config=thesis_rnn --data=jsb
extends: thesis_lstm
model:
  cell: rnn

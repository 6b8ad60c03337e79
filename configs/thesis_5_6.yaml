# Experiment 5.6 of Grasso (2020): the three cells on Classical Piano.
#   python -m nmp_jax.sweep --config=thesis_5_6
extends: thesis_lstm
data:
  source: piano_midi
sweep:
  sampler: grid
  group_by: model.cell
  space:
    model.cell: [rnn, gru, lstm]

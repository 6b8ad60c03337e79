"""The thesis's recurrent networks (Grasso 2020): each step reads a whole flattened window."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nmp_jax.models.base import Dropout, GapModel, State, slide
from nmp_jax.models.window_product import pays, window_product
from nmp_jax.scan import LSTM, Cell, Recurrent
from nmp_jax.scan.target import current_target


class RecurrentModel(GapModel):
    cell: Cell = LSTM
    units: int = 128
    bottleneck: int = 64
    output_bias: float = 0.0

    def start(self, lead_in: Float[Array, "W-1 B K"]) -> State:
        return super().start(lead_in), self.cell.zero_state(lead_in.shape[1], self.units)

    @nn.compact
    def __call__(
        self, state: State, steps: Float[Array, "T B K"], dropout: Dropout
    ) -> tuple[State, Float[Array, "T B W K"]]:
        history, windows = slide(state[0], steps)
        layer = Recurrent(
            self.cell, self.units, self.scan.implementation, self.scan.precision, name="recurrent"
        )
        project = None
        if current_target().platform == "cpu" and pays(self.window, steps[..., 0].size):
            project = functools.partial(
                window_product, jnp.concatenate([state[0].swapaxes(0, 1), steps])
            )
        hidden, memory = layer(windows.reshape(*steps.shape[:2], -1), state[1], project=project)
        narrow = self.dense(self.bottleneck, "bottleneck")(dropout(hidden, "hidden"))
        logits = self.dense(self.window * self.keys, "output", self.output_bias)(narrow)
        return (history, memory), logits.reshape(windows.shape)

"""The thesis's feedforward network (Grasso 2020)."""

import flax.linen as nn
from jaxtyping import Array, Float

from nmp_jax.models.base import Dropout, GapModel, State, slide


class Feedforward(GapModel):
    units: int = 32
    output_bias: float = 0.0

    @nn.compact
    def __call__(
        self, state: State, steps: Float[Array, "T B K"], dropout: Dropout
    ) -> tuple[State, Float[Array, "T B W K"]]:
        history, windows = slide(state, steps)
        each_step = nn.relu(self.dense(self.units, "step")(windows))
        hidden = nn.relu(self.dense(self.units, "hidden")(each_step.reshape(*steps.shape[:2], -1)))
        output = self.dense(self.window * self.keys, "output", self.output_bias)
        return history, output(dropout(hidden, "hidden")).reshape(windows.shape)

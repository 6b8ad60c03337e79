"""Trials that train together in one compiled program. `train` is a population of one."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from nmp_jax.config.schema import Config
from nmp_jax.tasks import Hyper, Problem, Task, Tree
from nmp_jax.training import step
from nmp_jax.training.devices import Layout
from nmp_jax.training.step import Progress, Trial


class Population:
    """Holds the trials and the corpus on the devices. Calls return before the work is done."""

    def __init__(self, problem: Problem, layout: Layout, trials: Trial) -> None:
        """`trials` are host arrays with a leading axis of trials, as `new_trials` gives."""
        task, training, validation = problem
        self.layout = layout
        self._training, self._validation = layout.place(
            layout.replicate((training.arrays, validation.arrays))
        )
        self.state = layout.place(layout.spread(trials))

        def advance(trial: Trial, shared: Tree) -> Trial:
            arrays, steps = shared
            return step.advance(task, layout, training._replace(arrays=arrays), trial, steps)

        def validate(trial: Trial, arrays: Tree) -> Trial:
            return step.validate(task, layout, validation._replace(arrays=arrays), trial)

        self._advance, self._validate = layout.compile(advance), layout.compile(validate)

    def advance(self, steps: int) -> None:
        for done in range(0, steps, step.MOST_STEPS):
            count = self.layout.replicate(np.int32(min(step.MOST_STEPS, steps - done)))
            self.state = self._advance(self.state, (self._training, count))

    def validate(self) -> None:
        self.state = self._validate(self.state, self._validation)

    def progress(self) -> Progress:
        return self.layout.gather(self.state.progress)

    def trials(self) -> Trial:
        """The whole population on the host, with no device axis."""
        return self.layout.gather(self.state)


def new_trials(task: Task, configs: Sequence[Config]) -> Trial:
    create = jax.jit(functools.partial(step.new_trial, task))
    trials = [create(Hyper.of(config)) for config in configs]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trials)


def pick(trials: Tree, index: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], trials)

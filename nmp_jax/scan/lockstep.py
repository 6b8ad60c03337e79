"""Several loops over time as one `lax.scan`.

XLA runs separate loops one after another on a CPU, but the independent work of one loop's body at
the same time. So this is how the two directions of a layer get a core each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax


class Loop(NamedTuple):
    """The arguments of a `lax.scan`, and what to make of its carry and its stacked outputs."""

    step: Callable[[Any, Any], tuple[Any, Any]]
    carry: Any
    per_step: Any
    finish: Callable[[Any, Any], Any]


def in_lockstep(loops: Sequence[Loop], reverse: bool) -> list[Any]:
    steps, carries, per_steps, finishes = zip(*loops, strict=True)

    def step_all(carries: Any, now: Any) -> Any:
        results = (step(*pair) for step, *pair in zip(steps, carries, now, strict=True))
        return tuple(zip(*results, strict=True))

    carries, stacked = lax.scan(step_all, carries, per_steps, reverse=reverse)
    return [finish(*pair) for finish, *pair in zip(finishes, carries, stacked, strict=True)]

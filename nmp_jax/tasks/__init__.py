"""Tasks: how a model gets its batches, its loss and its scores."""

from nmp_jax.tasks.base import Dataset, Loss, Scores, Task, Tree
from nmp_jax.tasks.hyper import Hyper
from nmp_jax.tasks.problem import Problem, make_task

__all__ = ["Dataset", "Hyper", "Loss", "Problem", "Scores", "Task", "Tree", "make_task"]

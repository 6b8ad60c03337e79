"""One process's part in a sweep, from opening the store to crowning the winners."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import optuna

from data_pipeline import UserError
from nmp_jax.config.sweep import SweepConfig
from nmp_jax.search import winners
from nmp_jax.search.context import Sweep
from nmp_jax.search.ledger import Ledger, Record, Shard, finished_records
from nmp_jax.search.standings import Standings
from nmp_jax.search.storage import Journal, Storage, open_postgres, parse_url
from nmp_jax.search.worker import Worker
from nmp_jax.training.pacing import deferring_signals
from nmp_jax.training.progress_bar import progress_bar
from nmp_jax.training.work_folder import WorkFolder

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SweepResults:
    trials: list[dict[str, Any]]  # the rows of trials.csv
    leaderboard: str
    table: list[dict[str, Any]]  # the rows of table.csv; none while other workers are still busy
    best: Path | None  # None too if the trials have several targets


def run_sweep(
    config: SweepConfig, folder: WorkFolder, url: str | None, shard: Shard
) -> SweepResults:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    database = parse_url(url) if url else None
    sweep = Sweep.prepare(config, folder)
    with contextlib.ExitStack() as held:
        sweep_id = _claim(sweep, database, shard)
        storage: Storage = held.enter_context(
            open_postgres(database, sweep_id)
            if database
            else Journal(sweep.journal(shard.own)).writing()
        )
        ledger = Ledger(storage, sweep.space, sweep_id, shard, sweep.objective.direction)
        shards = {shard.own: storage}

        def read() -> list[Record]:
            for other in set(range(shard.total)) - shards.keys():
                if sweep.journal(other).exists():
                    shards[other] = Journal(sweep.journal(other))
            variants = len(sweep.space.variants)
            return [
                record
                for part in shards.values()
                for record in finished_records(part.trials, sweep_id, variants)
            ]

        with deferring_signals() as stop, progress_bar(config.trials, len(read()), "trial") as bar:
            standings = Standings(sweep, storage, read, bar)
            standings.check_store()
            standings.publish()
            worker = Worker(sweep, ledger, standings, stop)
            with contextlib.closing(ledger.identities()) as names:
                for name in names:
                    worker.work_as(name)
            standings.publish()
        table = _conclude(sweep, storage, standings)
    best = folder.path / "best"
    return SweepResults(
        standings.rows(), standings.leaderboard(), table, best if table and best.exists() else None
    )


def _claim(sweep: Sweep, database: Any, shard: Shard) -> str:
    store = "one file" if shard.total == 1 else f"{shard.total} shards"
    if database:
        with open_postgres(database, ""):  # a wrong address must not tie the folder to a database
            store = "PostgreSQL"
    with sweep.folder.locked(wait=True):
        sweep.reconcile_reading()
        return sweep.folder.claim(
            sweep.config.settings(), sweep.data_fingerprint, sweep.code, store
        )


def _conclude(sweep: Sweep, storage: Storage, standings: Standings) -> list[dict[str, Any]]:
    if left := sweep.config.trials - len(standings.records):
        logger.info("%d trials are with other workers; the last to end picks the winners", left)
        return []
    if not standings.leaders:
        raise UserError(
            "every trial diverged or was pruned; lower the learning rates in sweep.space"
        )
    for variant, values in enumerate(sweep.space.variants):
        if variant not in standings.leaders:
            logger.warning("no trial with %s was completed, so it has no winner", values)
    with storage.lock("winners"):
        leaders = [standings.leaders[variant] for variant in sorted(standings.leaders)]
        return winners.crown(sweep, leaders)

"""The launchers, on a real PostgreSQL and a real Slurm with two nodes, all on loopback."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import psycopg
import pytest

from tests import support
from tests.support import ROOT, TINY, read_csv, wait_until

pytestmark = pytest.mark.cluster
PASSWORD = "open-sesame"
URL = f"postgresql://sweeper:{PASSWORD}@127.0.0.1:5544/postgres"
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
"""


@contextlib.contextmanager
def daemon(*command, log, **options):
    with log.open("ab") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    addresses = [
        each.address
        for all_ in psutil.net_if_addrs().values()
        for each in all_
        if each.family == socket.AF_INET
    ]
    if not all(address.startswith("127.") for address in addresses):
        pytest.fail(
            "Slurm listens on every interface: run this in a network namespace, as .ci/run does"
        )


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    with tempfile.TemporaryDirectory() as name:  # pytest's own folder is closed to other users
        folder = Path(name)
        shutil.chown(folder, "postgres")
        (folder / "password").write_text(PASSWORD)
        data = ["-D", folder / "data"]
        login = ["-U", "sweeper", "-A", "scram-sha-256", "--pwfile", folder / "password"]
        subprocess.run(
            [programs / "initdb", *data, *login, "--no-sync"],
            user="postgres",
            cwd=folder,
            check=True,
            capture_output=True,
        )
        log = tmp_path_factory.mktemp("postgres") / "log"
        with daemon(
            programs / "postgres",
            *data,
            "-h",
            "127.0.0.1",
            "-p",
            "5544",
            "-k",
            folder,
            log=log,
            user="postgres",
            cwd=folder,
        ):
            wait_until(lambda: "ready to accept" in log.read_text(), seconds=60)
            yield URL


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a Slurm command and gives what it prints."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(
        SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder)
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = support.environment({"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable})

    def call(*command, cwd=None, **variables):
        return subprocess.run(
            command, env=env | variables, cwd=cwd, capture_output=True, text=True
        ).stdout.strip()

    with contextlib.ExitStack() as running:
        running.enter_context(daemon("slurmctld", "-D", log=folder / "controller.log", env=env))
        for node in ("n1", "n2"):
            running.enter_context(
                daemon("slurmd", "-D", "-N", node, log=folder / f"{node}.log", env=env)
            )
        wait_until(lambda: call("sinfo", "-h", "-o", "%D %T") == "2 idle", seconds=90)
        yield call
        call("scancel", "--user=root")


def workers(folder):
    def is_worker(line):
        return line[:3] == [sys.executable, "-m", "nmp_jax.sweep"] and f"--workdir={folder}" in line

    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if is_worker(process.info["cmdline"] or [])
    ]


def count_trials(state):
    with psycopg.connect(URL) as database, contextlib.suppress(psycopg.errors.UndefinedTable):
        return database.execute("SELECT count(*) FROM trials WHERE state = %s", [state]).fetchone()[
            0
        ]
    return 0


def logs(folder):
    return "".join(path.read_text() for path in folder.glob("*.out"))


def test_a_sweep_survives_a_killed_worker(postgres, slurm, chords, tmp_path):
    space = {"train.learning_rate": {"low": 1e-3, "high": 1e-1, "log": True}}
    search = {"sampler": "tpe", "trials": 16, "prune": False, "space": space}
    config = support.write_config(
        tmp_path / "sweep.yaml", TINY | {"train.epochs": 300, "sweep": search}
    )
    folder = tmp_path / "run"
    arguments = [f"--config={config}", f"--data={chords}", f"--workdir={folder}"]
    job = slurm(
        "sbatch",
        "--parsable",
        "--array=0-1",
        ROOT / "launch/slurm_sweep.sh",
        *arguments,
        cwd=tmp_path,
        NMP_JAX_STORAGE=postgres,
    )
    assert job.isdigit()

    wait_until(
        lambda: (
            (count_trials("COMPLETE") and count_trials("RUNNING") > 2) or not slurm("squeue", "-h")
        )
    )
    assert len(workers(folder)) == 2, logs(tmp_path)
    workers(folder)[0].kill()
    wait_until(lambda: not slurm("squeue", "-h"))

    rows = read_csv(folder / "trials.csv")
    assert [(row["trial"], row["state"]) for row in rows] == [
        (str(n), "complete") for n in range(16)
    ], logs(tmp_path)
    assert (count_trials("COMPLETE"), count_trials("RUNNING")) == (16, 0)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert (folder / "best" / "model.npz").exists()
    assert not [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and PASSWORD.encode() in path.read_bytes()
    ]

    wrong = support.command(
        "nmp_jax.sweep", *arguments, f"--storage={postgres.replace(PASSWORD, 'hunter2')}"
    )
    assert "password authentication failed" in wrong.stderr.splitlines()[-1]
    assert "hunter2" not in wrong.stderr
    assert "Traceback" not in wrong.stderr


def test_an_array_with_no_database_runs_as_shards(slurm, chords, tmp_path):
    search = {"sampler": "grid", "space": {"train.seed": [0, 1, 2, 3]}}
    config = support.write_config(
        tmp_path / "sweep.yaml", TINY | {"data.source": str(chords), "sweep": search}
    )
    slurm(
        "sbatch",
        "--array=1-2",
        ROOT / "launch/slurm_sweep.sh",
        f"--config={config}",
        "--workdir=run",
        cwd=tmp_path,
    )
    wait_until(lambda: not slurm("squeue", "-h"))
    assert [row["train.seed"] for row in read_csv(tmp_path / "run/trials.csv")] == list("0123"), (
        logs(tmp_path)
    )
    assert len(list((tmp_path / "run/store").glob("shard-*.log"))) == 2
    assert (tmp_path / "run/best/model.npz").exists()


def test_one_run_trains_on_two_nodes(slurm, chords, tmp_path):
    config = support.write_config(tmp_path / "tiny.yaml", TINY | {"data.source": str(chords)})
    slurm(
        "sbatch",
        "--nodes=2",
        ROOT / "launch/slurm_train.sh",
        f"--config={config}",
        "--workdir=run",
        cwd=tmp_path,
    )
    wait_until(lambda: not slurm("squeue", "-h"))
    assert "on 4 × cpu" in logs(tmp_path)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["run"]["steps"] == 12

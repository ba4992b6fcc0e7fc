"""Submits recipes/train.sbatch to a real Slurm on loopback. `make test-slurm` runs it.

It needs Debian's slurmctld, slurmd and slurm-client. Its two nodes are both this machine, and their
CPUs and GPUs are only declared.
"""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import (
    ROOT,
    assert_identical,
    flags_for,
    free_ports,
    history,
    steps,
    tensors,
    wait_until,
)

NODES = ("127.0.0.2", "127.0.0.3")  # Workers find each other by these names, so they must resolve.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
SlurmUser={user}
SlurmdUser={user}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:2
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
RUN = (
    "Experiment.train_steps = 1000",
    "SummaryHook.every_steps = 10",
    "EvalHook.every_steps = 100",
)
# So that the run outlasts the half minute between Slurm's looks at time limits.
SLOWLY = ("Experiment.hooks = [@Sleep()]", "Sleep.secs = 0.7", "Sleep.every_steps = 10")


def ask(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    missing = [name for name in ("slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
    assert not missing, "apt-get install --no-install-recommends slurmctld slurmd slurm-client"
    folder, host = tmp_path / "slurm", socket.gethostname().partition(".")[0]
    for node in NODES:
        (folder / f"spool-{node}").mkdir(parents=True)
    user, ports = getpass.getuser(), free_ports(3)
    config = CONFIG.format(folder=folder, host=host, user=user, ports=ports, nodes=NODES)
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with contextlib.ExitStack() as cleanup:
        daemons = []
        for command in (["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in NODES)):
            daemons.append(cleanup.enter_context(subprocess.Popen(command)))
            cleanup.callback(daemons[-1].terminate)
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", *daemons)
        cleanup.callback(wait_until, lambda: not ask("squeue", "--noheader"))
        cleanup.callback(ask, "scancel", "--partition=all")
        yield


def submit(*bindings, model_dir):
    flags = flags_for(bindings, {"model_dir": model_dir})
    return ask("sbatch", "--parsable", ROOT / "recipes/train.sbatch", *flags)


def field(job, name):
    return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


def wait_for(job, condition):
    wait_until(lambda: condition() or field(job, "State") in ("COMPLETED", "FAILED"))
    assert condition(), Path(f"slurm-{job}.out").read_text()


def test_a_job_near_its_time_limit_requeues_itself_and_ends_on_the_unbroken_bits(slurm):
    unbroken = submit(*RUN, model_dir="unbroken")
    wait_for(unbroken, lambda: field(unbroken, "State") == "COMPLETED")

    job = submit(*RUN, *SLOWLY, model_dir="run")
    wait_for(job, steps)
    ask("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm itself sends the signal.
    wait_for(job, lambda: field(job, "RestartCnt") == "1")
    ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for(job, lambda: field(job, "State") == "COMPLETED")

    first, second = json.loads(Path("run/run.json").read_text())["launches"]
    assert 0 < first["last_step"] < second["last_step"] == 1000
    output = Path(f"slurm-{job}.out").read_text()
    assert "SIGUSR1" in output and output.count("as worker 1 of 2") == 2, output
    assert all(output.count(f"This one is at {node}.") == 2 for node in NODES), output
    assert_identical(tensors(), tensors("unbroken"))
    assert history("validation") == history("validation", "unbroken")

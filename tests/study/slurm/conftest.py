"""A real one-node Slurm cluster, on loopback and in a scratch folder, for as long as the tests run."""

import getpass
import ipaddress
import os
import shutil
import socket
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

CONFIG = """\
ClusterName=ablation
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# A requeued job waits for its credential to expire, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes={host} Default=YES MaxTime=INFINITE State=UP
PartitionName=short Nodes={host} MaxTime=2 State=UP
"""


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def loopback_name():
    """The daemons listen on the address of the host's name. If that is not loopback, they get another name."""
    name = socket.gethostname()
    if ipaddress.ip_address(socket.gethostbyname(name)).is_loopback:
        return name.partition(".")[0], []
    return "localhost", ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def until(condition, folder):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
        time.sleep(0.2)


@pytest.fixture(scope="session")
def cluster():
    search = f"{os.environ['PATH']}:/usr/sbin"
    munged, slurmctld, slurmd = (shutil.which(name, path=search) for name in ("munged", "slurmctld", "slurmd"))
    assert munged and slurmctld and slurmd, "Install Debian's slurm-wlm and munge."
    assert os.geteuid() == 0, "The test cluster makes device files, and so needs root."
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, since it holds sockets
    folder.chmod(0o755)
    host, renamed = loopback_name()
    for name in ("state", "spool"):
        (folder / name).mkdir()
    for index in range(2):  # copies of the null device stand in for GPUs
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    settings = CONFIG.format(host=host, ports=free_ports(2), user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    own_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    daemons = []
    with pytest.MonkeyPatch.context() as patch, (folder / "daemons.log").open("w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*command):
            daemons.append(subprocess.Popen(command, stdout=log, stderr=log))

        try:
            start(munged, "--foreground", f"--socket={folder}/munge.socket", *own_files)
            until((folder / "munge.socket").exists, folder)
            start(*renamed, slurmctld, "-D")
            start(*renamed, slurmd, "-D")
            until(lambda: output("sinfo", "--noheader", "--format=%t") == "idle", folder)
            yield
            output("scancel", "--me")
            until(lambda: not output("squeue", "--noheader"), folder)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)
    shutil.rmtree(folder)


@pytest.fixture
def slurm(cluster):
    """Runs one of Slurm's commands on the test cluster, and returns what it printed."""
    return output

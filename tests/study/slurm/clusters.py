"""Real Slurm clusters in a scratch folder: one node on loopback, and two nodes in namespaces of their own."""

import getpass
import ipaddress
import os
import shutil
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

COMMON = """\
ClusterName=ablation
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# A requeued job waits for its credential to expire, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
"""
ONE_NODE = """\
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes={host} Default=YES MaxTime=INFINITE State=UP
PartitionName=short Nodes={host} MaxTime=2 State=UP
"""
TWO_NODES = """\
SlurmctldHost=node1
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MaxArraySize=6
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=node1
AccountingStoragePass={folder}/munge.socket
AccountingStorageEnforce=limits,qos
NodeName=node[1-2] CPUs=2 RealMemory=8000
PartitionName=main Nodes=node[1-2] Default=YES MaxTime=INFINITE State=UP
"""
ACCOUNTING = """\
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
DbdHost=node1
SlurmUser={user}
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser={user}
"""
ADDRESSES = {"node1": "10.0.0.1", "node2": "10.0.0.2"}  # on a link that joins only the two namespaces


class Cluster:
    def __init__(self, folder, log):
        self.folder, self._log, self._daemons = folder, log, []
        self.login = ["env", f"SLURM_CONF={folder}/slurm.conf"]  # what a command is run under, to reach it

    def __call__(self, *command):
        """Runs a command on the login node, and returns what it printed."""
        return subprocess.run([*self.login, *command], capture_output=True, text=True, check=False).stdout.strip()

    def write(self, name, text, **values):
        (self.folder / name).touch(0o600)
        (self.folder / name).write_text(text.format(user=getpass.getuser(), folder=self.folder, **values))

    def start(self, *command):
        self._daemons.append(subprocess.Popen([*self.login, *command], stdout=self._log, stderr=self._log))
        return self._daemons[-1]

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, (self.folder / "daemons.log").read_text()
            time.sleep(0.2)

    def until_idle(self):
        self.until(lambda: self("sinfo", "--noheader", "--format=%t") == "idle")

    def limit(self, *settings):
        """Changes the QOS that every job has."""
        assert "Modified" in self("sacctmgr", "--immediate", "modify", "qos", "normal", "set", *settings)

    def clear(self):
        self("scancel", "--me")
        self.until(lambda: not self("squeue", "--noheader"))

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait(60)


@contextmanager
def one_node():
    """It has no accounting database, and does not count memory."""
    with _scratch() as cluster:
        host, renamed = _loopback_name()
        for index in range(2):  # copies of the null device stand in for GPUs
            os.mknod(cluster.folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        cluster.write("gres.conf", "Name=gpu File={folder}/gpu[0-1]\n")
        cluster.write("slurm.conf", COMMON + ONE_NODE, host=host, ports=_free_ports(2))
        cluster.start(*renamed, _program("slurmctld"), "-D")
        cluster.start(*renamed, _program("slurmd"), "-D")
        cluster.until_idle()
        yield cluster
        cluster.clear()


@contextmanager
def two_nodes():
    """It counts memory and enforces limits. Its nodes reach each other and nothing else; the first is the login."""
    with _scratch() as cluster:
        cluster.write("slurm.conf", COMMON + TWO_NODES)
        first, second = _linked_nodes(cluster)
        cluster.login = [*first, *cluster.login]
        _start_accounting(cluster)
        cluster.start(_program("slurmctld"), "-D")
        cluster.start(_program("slurmd"), "-D")
        cluster.start(*second, _program("slurmd"), "-D")
        cluster.until_idle()
        yield cluster
        cluster.clear()


@contextmanager
def _scratch():
    assert os.geteuid() == 0, "The test clusters make device files and namespaces, and so need root."
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, since it holds sockets
    folder.chmod(0o755)
    (folder / "state").mkdir()
    with (folder / "daemons.log").open("w") as log:
        cluster = Cluster(folder, log)
        try:
            cluster.write("munge.key", os.urandom(64).hex())
            own_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
            cluster.start(_program("munged"), "--foreground", f"--socket={folder}/munge.socket", *own_files)
            cluster.until((folder / "munge.socket").exists)
            yield cluster
        finally:
            cluster.stop()
    shutil.rmtree(folder)


def _linked_nodes(cluster):
    """For each node, what a command is run under to be on it. The namespaces end with their last process."""
    cluster.write("hosts", "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()))
    holders = {}
    for name in ADDRESSES:
        ready = cluster.folder / f"{name}.ready"
        script = f"hostname {name} && mount --bind {cluster.folder}/hosts /etc/hosts && touch {ready} && exec sleep inf"
        holders[name] = str(cluster.start("unshare", "--net", "--uts", "--mount", "sh", "-c", script).pid)
        cluster.until(ready.exists)
    ip, (first, second) = _program("ip"), holders.values()
    nodes = [["nsenter", f"--target={pid}", "--net", "--uts", "--mount"] for pid in (first, second)]
    pair = ["link", "add", "name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second]
    subprocess.run([*nodes[0], ip, *pair], check=True)
    for node, address in zip(nodes, ADDRESSES.values(), strict=True):
        steps = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        subprocess.run([*node, ip, "-batch", "-"], input=steps, text=True, check=True)
    return nodes


def _start_accounting(cluster):
    """slurmdbd listens on every address, and the database asks for no password, so both stay in a namespace."""
    folder, user = cluster.folder, getpass.getuser()
    database = ["--no-defaults", f"--datadir={folder}/database", f"--user={user}", "--innodb-log-file-size=8M"]
    access = ["--skip-grant-tables", "--bind-address=127.0.0.1", f"--socket={folder}/database.socket"]
    assert cluster.start(_program("mariadb-install-db"), *database, "--skip-test-db").wait(120) == 0
    cluster.start(_program("mariadbd"), *database, *access, "--innodb-flush-log-at-trx-commit=0")
    cluster.until((folder / "database.socket").exists)
    cluster.write("slurmdbd.conf", ACCOUNTING)
    cluster.start(_program("slurmdbd"), "-D")
    cluster.until(lambda: "normal" in cluster("sacctmgr", "show", "qos"))
    cluster("sacctmgr", "--immediate", "add", "cluster", "ablation")


def _program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is missing. Install Debian's slurm-wlm, munge, slurmdbd, mariadb-server and iproute2."
    return found


def _free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def _loopback_name():
    """The daemons listen on the address of the host's name. If that is not loopback, they get another name."""
    name = socket.gethostname()
    if ipaddress.ip_address(socket.gethostbyname(name)).is_loopback:
        return name.partition(".")[0], []
    return "localhost", ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]

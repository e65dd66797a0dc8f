"""The test clusters last for as long as a file of tests runs."""

import pytest

from . import clusters


@pytest.fixture(scope="module")
def cluster():
    with clusters.one_node() as started:
        yield started


@pytest.fixture(scope="module")
def cluster_of_two():
    with clusters.two_nodes() as started:
        yield started


@pytest.fixture
def slurm(cluster, ablate):
    """Runs one of Slurm's commands on the one-node cluster, and returns what it printed. `ablate` submits there."""
    ablate.under = cluster.login
    yield cluster
    cluster.clear()


@pytest.fixture
def two_nodes(cluster_of_two, ablate):
    """The same for the cluster that has two nodes and enforces limits."""
    ablate.under = cluster_of_two.login
    yield cluster_of_two
    cluster_of_two.clear()
    cluster_of_two.limit("MaxSubmitJobsPerUser=-1", "MaxWall=-1", "Flags=-1")

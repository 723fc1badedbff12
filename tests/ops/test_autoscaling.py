"""The number of replicas through upgrades and rollbacks, on a real API server.

Helm 4 applies on the server, and Helm 3 patches from the client, as does Helm 4 for a release that began so.
"""

import pytest

from tests.ops.chart import CHART, RELEASE, run

FIXED = {"model": "org/model", "replicaCount": 4, "store": {"valkey": {"url": "valkey://valkey"}}}
SCALED = FIXED | {"autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus", "maxReplicas": 9}}
SERVER_SIDE, CLIENT_SIDE = "--server-side=true", "--server-side=false"


class Release:
    """Each step gives the number of replicas after it."""

    def __init__(self, cluster, values, *flags, chart=CHART):
        self.cluster, self.namespace = cluster, cluster.namespace()
        cluster.deploy("install", self.namespace, values, *flags, chart=chart)

    def replicas(self):
        return self.cluster.get(self.namespace, "deployment")["spec"]["replicas"]

    def upgrade(self, values, *flags):
        self.cluster.deploy("upgrade", self.namespace, values, *flags)
        return self.replicas()

    def rollback(self, *arguments):
        self.cluster.helm(self.namespace, "rollback", RELEASE, *arguments)
        return self.replicas()

    def autoscale(self, count):
        """Through the scale subresource, as the autoscaler does."""
        self.cluster.kubectl("-n", self.namespace, "scale", "deployment", RELEASE, f"--replicas={count}")


def test_server_side_upgrades_keep_the_replicas_and_then_leave_them_to_the_autoscaler(cluster, released):
    release = Release(cluster, FIXED, SERVER_SIDE, chart=released)
    assert release.upgrade(SCALED) == 4
    assert release.upgrade(SCALED) == 4, "the autoscaler has not touched the field yet"
    release.autoscale(6)
    assert release.upgrade(SCALED) == 6
    assert release.upgrade(SCALED) == 6
    release.autoscale(7)
    assert release.rollback() == 7

    refused = cluster.deploy("upgrade", release.namespace, FIXED, check=False)
    assert (".spec.replicas" in refused.stderr, release.replicas()) == (True, 7)
    assert release.rollback(2, "--force-conflicts") == 4
    release.autoscale(8)
    assert release.upgrade(FIXED, "--force-conflicts") == 4


def test_client_side_upgrades_keep_the_replicas(cluster, released):
    release = Release(cluster, FIXED, CLIENT_SIDE, chart=released)
    assert release.upgrade(SCALED, "--reuse-values", "--set=autoscaling.minReplicas=2") == 4
    release.autoscale(6)
    assert release.upgrade(SCALED) == 6
    release.autoscale(7)
    assert release.upgrade(SCALED) == 7
    assert release.rollback() == 6
    assert release.upgrade(FIXED) == 4


def test_a_release_that_moves_to_client_side_apply_keeps_its_replicas(cluster):
    release = Release(cluster, FIXED, SERVER_SIDE)
    release.autoscale(5)
    assert release.upgrade(SCALED, CLIENT_SIDE) == 5
    release.autoscale(6)
    assert release.upgrade(SCALED, CLIENT_SIDE) == 6


@pytest.mark.parametrize("side", [SERVER_SIDE, CLIENT_SIDE])
def test_a_release_that_was_always_autoscaled_never_sets_the_replicas(cluster, released, side):
    release = Release(cluster, SCALED, side, chart=released)
    release.autoscale(6)
    assert release.upgrade(SCALED) == 6
    release.autoscale(7)
    assert release.rollback() == 7


def test_with_no_cluster_to_ask_an_upgrade_states_no_number():
    flags = ["--is-upgrade", "--kube-version=1.34.0", "--show-only=templates/deployment.yaml", "--values=-"]
    stated = ["replicas:" in run("helm", "template", CHART, *flags, given=v).stdout for v in (FIXED, SCALED)]
    assert stated == [True, False]

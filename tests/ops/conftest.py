import pytest

from tests.ops.cluster import running_cluster
from tests.support.first_release import first_release


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    """The first release's chart."""
    return first_release(tmp_path_factory.mktemp("released"), "helm/turnstile")

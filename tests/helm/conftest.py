import pytest

from tests.support.kube import run_cluster


@pytest.fixture(scope="module")
def cluster():
    with run_cluster() as started:
        yield started


@pytest.fixture
def space(cluster):
    """A namespace that admits only pods which meet the strictest Pod Security Standard."""
    return cluster.namespace(**{"pod-security.kubernetes.io/enforce": "restricted"})

import pytest
from simulators import simulate_crossed_people

import hurdlemix as hm


@pytest.fixture(scope="session")
def salamanders():
    return hm.datasets.salamanders()


@pytest.fixture(scope="session")
def shared_fit(salamanders):
    return hm.fit("count ~ spp + mined + (1 | site)", salamanders, coupling="shared")


@pytest.fixture(scope="session")
def people():
    return simulate_crossed_people()

"""A seeded slice of the sweep of planted faults."""

import pytest

from sweeps import planted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", planted.ARCHITECTURES)
def test_planted_faults_are_named(name):
    assert planted.sweep([name], trials=1, seed=1) == {
        f"{command}, {kind}: right": 1
        for command in ("run", "watch")
        for kind in ("planted", "unplanted")
    }

"""Each test here runs on a simulated GPU, and on a real one where there is one."""

import pytest

from tests.simulated_cuda import simulated

SIMULATED = pytest.param("simulated", marks=pytest.mark.simulated_cuda)
# No limit on time, since a first compile may take minutes. The supervisor notices hangs.
REAL = pytest.param("real", marks=[pytest.mark.cuda, pytest.mark.timeout(0)])


@pytest.fixture(params=[SIMULATED, REAL])
def kind(request):
    return request.param


@pytest.fixture
def gpu(kind):
    """Makes the device `cuda` usable in this process and in the workers that it starts."""
    if kind == "real":
        yield None
    else:
        with simulated() as device:
            yield device

"""`launch-runtime` on a simulated GPU."""

import sys

from slipring.cli.launch_runtime import main
from tests.simulated_cuda import simulated

with simulated():
    sys.exit(main())

"""With this folder and `tests` on PYTHONPATH, every Python process has the simulated device, and `auto` takes it."""

import functools

from parelm.compression.calibration.generated_text import generate_rows
from parelm.planner import measure, shrink
from parelm.runner import stage
from parelm.tasks.language import causal

from support import second_device

# Each decoded token costs as much there as a whole batch, and the timed step would take half a minute.
stage.generate_rows = shrink.generate_rows = functools.partial(generate_rows, length=8)
causal._SAMPLE_TOKENS = causal._SHORT_SAMPLE_TOKENS = 2
measure._kept_timing = lambda _: 1e-12

simulation = second_device.simulating()
simulation.__enter__()

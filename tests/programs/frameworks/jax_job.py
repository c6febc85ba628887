"""One collective of JAX's, on CPUs. The arguments are those of initialize(), as NAME=VALUE."""

import signal
import sys

import jax
from jax.experimental import multihost_utils

given = dict(argument.split("=") for argument in sys.argv[1:])
jax.distributed.initialize(
    given["coordinator_address"], int(given["num_processes"]), int(given["process_id"])
)
# JAX takes SIGTERM for a notice of preemption, and goes on.
signal.signal(signal.SIGTERM, signal.SIG_DFL)
total = multihost_utils.process_allgather(jax.numpy.ones(2)).sum()
assert total == 2 * jax.process_count()

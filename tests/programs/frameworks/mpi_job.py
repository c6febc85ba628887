"""One all-reduce of MPI's. The rank that LATE names never gets as far as MPI_Init."""

import os
import time


def read_manifest():
    time.sleep(3600)


if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == os.environ.get("LATE"):
    read_manifest()

from mpi4py import MPI

# As in C. mpi4py would raise an error, and then wait for the other ranks.
MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_ARE_FATAL)
assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size

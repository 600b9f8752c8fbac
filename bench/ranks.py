"""Strong scaling of the PETSc example, from one MPI rank to two. It needs `make mpi`."""

import re
import subprocess
import sys

from harness import BUILD_DIRECTORY, format_time, mark_if_missed, print_header, print_row

# A Python program that runs one rank, and then prints that rank's peak memory in kB.
MEMORY_WRAPPER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], close_fds=False);"
    "print('peak', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run_example(rank_count: int, side: int, slices: int) -> tuple[float, float]:
    """The seconds of the solve, and the largest peak memory of any rank in MB."""
    launcher = ["mpirun", "--allow-run-as-root", "-n", str(rank_count), "-x", "OMP_NUM_THREADS=1"]
    program = [str(BUILD_DIRECTORY / "petsc" / "tomography_mpi"), "-side", str(side), "-slices", str(slices)]
    command = [*launcher, sys.executable, "-c", MEMORY_WRAPPER, *program]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds = float(re.findall(r"([\d.]+) s\n", output)[0])
    return seconds, max(map(int, re.findall(r"peak (\d+)", output))) / 1024


def measure_strong_scaling() -> None:
    print_header(
        "Tomography on MPI ranks", "Voxels", "1 rank", "2 ranks", "Ratio", "MB on 1", "MB on each of 2", "Ratio"
    )
    _, baseline_memory = run_example(2, side=4, slices=2)
    for side, slices in ((32, 32), (64, 32)):
        serial_time, serial_memory = run_example(1, side, slices)
        parallel_time, parallel_memory = run_example(2, side, slices)
        serial_memory -= baseline_memory
        parallel_memory -= baseline_memory
        speedup = serial_time / parallel_time
        print_row(
            f"{side}×{side}×{slices}",
            format_time(serial_time),
            format_time(parallel_time),
            mark_if_missed(f"{speedup:.2f}", speedup > 1.6),
            f"{serial_memory:.0f}",
            f"{parallel_memory:.0f}",
            f"{serial_memory / parallel_memory:.2f}",
        )

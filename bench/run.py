"""Prints the benchmarks as Markdown tables. Usage: run.py BUILD_DIRECTORY [SECTION ...]"""

import os
import sys
import warnings

import accuracy
import batches
import bounded
import features
import fields
import gaussian
import images
import instruments
import large
import noise
import nonlinear
import ranks
import readers
import robust
import sampling
import sklearn
from harness import library
from threadpoolctl import threadpool_info

DEFAULT_SECTIONS = {
    "accuracy": accuracy.compare_accuracy,
    "defaults": accuracy.compare_default_speed,
    "peers": gaussian.compare_with_peers,
    "python": gaussian.time_python_interface,
    "options": gaussian.time_options,
    "memory": gaussian.measure_memory,
    "rounding": gaussian.measure_accuracy,
    "sampler": robust.compare_with_nuts,
    "families": robust.time_noise_families,
    "growth": robust.measure_row_scaling,
    "automatic": robust.time_noise_selection,
    "sweep": bounded.compare_with_nnls,
    "batches": batches.measure_batches,
    "sizes": bounded.measure_size_scaling,
    "chains": sampling.compare_samplers,
    "grids": sampling.measure_grid_dependence,
    "groups": nonlinear.compare_groups_with_lmfit,
    "darcy": nonlinear.compare_darcy_with_gauss_newton,
    "fish": nonlinear.compare_growth_with_nuts,
    "fields": fields.compare_field_priors,
    "images": large.compare_deconvolution,
    "scaling": large.measure_image_scaling,
    "lucy": images.compare_with_richardson_lucy,
    "bregman": images.compare_with_split_bregman,
    "features": features.time_features,
    "kernels": features.time_kernels,
    "t1t2": instruments.compare_t1t2_with_nnls,
    "readers": features.compare_readers,
    "binary_readers": readers.compare_binary_readers,
}
# These take many minutes each, and run only when named.
SLOW_SECTIONS = {
    "instruments": instruments.measure_coverage,
    "deer": instruments.compare_with_deerlab,
    "walk": nonlinear.compare_flow_with_metropolis,
    "flow_noise": nonlinear.measure_flow_errors,
    "tomography": large.compare_tomography_with_gibbs,
    "noise": noise.measure_noise_selection,
    "ranks": ranks.measure_strong_scaling,
}

if __name__ == "__main__":
    sections = DEFAULT_SECTIONS | SLOW_SECTIONS
    selected = sys.argv[2:] or list(DEFAULT_SECTIONS)
    if unknown := [name for name in selected if name not in sections]:
        sys.exit(f"there is no section '{unknown[0]}'; the sections are {', '.join(sections)}")
    warnings.simplefilter("ignore")
    blas_cores = {pool.get("architecture") for pool in threadpool_info() if "scipy" in pool["filepath"]}
    print(
        f"{os.cpu_count()} cores; scikit-learn {sklearn.__version__} on OpenBLAS kernels {blas_cores}, "
        f"varinv and GSL on {library.get_blas_core_name().decode()}"
    )
    for name, run_section in sections.items():
        if name in selected:
            run_section()

/* Parallel-beam tomography of a volume whose slices are distributed over MPI ranks. Each rank assembles the
 * rows of H for the rays of its own slices. The rays are slightly tilted, so they couple each rank to its
 * neighbours only.
 *
 *   mpirun -n 4 tomography_mpi -side 64 -slices 32 -angles 60 */
#include <math.h>
#include <varinv/petsc.h>

/* The volume has slices x side x side voxels, and each slice has angles x side rays. */
typedef struct {
  PetscInt side, slices, angles;
} scan_geometry;

/* The phantom is a cylinder with a Gaussian inclusion. */
static double evaluate_phantom(scan_geometry geometry, PetscInt voxel) {
  const PetscInt side = geometry.side;
  const PetscInt col = voxel % side, row = voxel / side % side, slice = voxel / side / side;
  const double u = (col + 0.5) / side - 0.5;
  const double v = (row + 0.5) / side - 0.5;
  const double w = (slice + 0.5) / geometry.slices - 0.5;
  const double cylinder = exp(-pow((u * u + v * v) / 0.15, 4));
  const double inclusion = exp(-(pow(u - 0.15, 2) + v * v + w * w / 4) / 0.01);
  return cylinder * (1 + inclusion);
}

/* Samples the ray at intervals of one voxel, with nearest-neighbour interpolation. */
static PetscErrorCode add_ray(Mat H, scan_geometry geometry, PetscInt ray) {
  const PetscInt side = geometry.side;
  const PetscInt detector = ray % side;
  const PetscInt angle_index = ray / side % geometry.angles;
  const PetscInt ray_slice = ray / side / geometry.angles;
  const double angle = M_PI * angle_index / geometry.angles;
  const double centre = side / 2.0;
  const double offset = detector + 0.5 - centre;
  for (PetscInt step = 0; step < side; step++) {
    const double distance = step + 0.5 - centre;
    const double row = centre + offset * sin(angle) + distance * cos(angle);
    const double col = centre + offset * cos(angle) - distance * sin(angle);
    const double slice = ray_slice + 0.5 + 1.5 * distance / side;
    if (row >= 0 && row < side && col >= 0 && col < side && slice >= 0 && slice < geometry.slices) {
      const PetscInt voxel = ((PetscInt)slice * side + (PetscInt)row) * side + (PetscInt)col;
      PetscCall(MatSetValue(H, ray, voxel, 1, ADD_VALUES));
    }
  }
  return 0;
}

static PetscErrorCode assemble_matrix(scan_geometry geometry, Mat *H) {
  const PetscInt side = geometry.side;
  PetscInt local_slices = PETSC_DECIDE, first, end;
  PetscCall(PetscSplitOwnership(PETSC_COMM_WORLD, &local_slices, &geometry.slices));
  PetscCall(MatCreateAIJ(PETSC_COMM_WORLD, local_slices * geometry.angles * side, local_slices * side * side,
                         PETSC_DETERMINE, PETSC_DETERMINE, side, nullptr, side / 5 + 1, nullptr, H));
  PetscCall(MatGetOwnershipRange(*H, &first, &end));
  for (PetscInt ray = first; ray < end; ray++)
    PetscCall(add_ray(*H, geometry, ray));
  PetscCall(MatAssemblyBegin(*H, MAT_FINAL_ASSEMBLY));
  return MatAssemblyEnd(*H, MAT_FINAL_ASSEMBLY);
}

/* An approximately standard normal number: the sum of 12 uniform ones, minus 6. They are hashes of the ray's
 * index, so the data do not depend on the number of ranks. */
static double generate_noise(PetscInt ray) {
  double sum = -6;
  for (uint64_t k = 1; k <= 12; k++) {
    uint64_t bits = 12 * (uint64_t)ray + k;
    for (int round = 0; round < 3; round++)
      bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    sum += (double)(bits >> 11) * 0x1p-53;
  }
  return sum;
}

static PetscErrorCode simulate_data(scan_geometry geometry, Mat H, Vec *truth, Vec *d) {
  PetscInt first, end;
  PetscCall(MatCreateVecs(H, truth, d));
  PetscCall(VecGetOwnershipRange(*truth, &first, &end));
  for (PetscInt voxel = first; voxel < end; voxel++)
    PetscCall(VecSetValue(*truth, voxel, evaluate_phantom(geometry, voxel), INSERT_VALUES));
  PetscCall(VecAssemblyBegin(*truth));
  PetscCall(VecAssemblyEnd(*truth));
  PetscCall(MatMult(H, *truth, *d));
  PetscCall(VecGetOwnershipRange(*d, &first, &end));
  for (PetscInt ray = first; ray < end; ray++)
    PetscCall(VecSetValue(*d, ray, 0.01 * geometry.side * generate_noise(ray), ADD_VALUES));
  PetscCall(VecAssemblyBegin(*d));
  return VecAssemblyEnd(*d);
}

/* Overwrites `truth` with the error. */
static PetscErrorCode print_summary(const vi_petsc_result *result, Vec truth, double seconds) {
  double truth_norm, error_norm;
  PetscCall(VecNorm(truth, NORM_2, &truth_norm));
  PetscCall(VecAXPY(truth, -1, result->mean));
  PetscCall(VecNorm(truth, NORM_2, &error_norm));
  return PetscPrintf(PETSC_COMM_WORLD, "%zu unknowns; sigma %.4f; relative error %.4f; %.2f s\n%s",
                     result->info.unknown_count, result->sigma.mean, error_norm / truth_norm, seconds,
                     result->warnings);
}

int main(int argc, char **argv) {
  scan_geometry geometry = {.side = 32, .slices = 16, .angles = 90};
  vi_petsc_inputs inputs = {};
  Vec truth;
  PetscCall(PetscInitialize(&argc, &argv, nullptr, nullptr));
  PetscCall(PetscOptionsGetInt(nullptr, nullptr, "-side", &geometry.side, nullptr));
  PetscCall(PetscOptionsGetInt(nullptr, nullptr, "-slices", &geometry.slices, nullptr));
  PetscCall(PetscOptionsGetInt(nullptr, nullptr, "-angles", &geometry.angles, nullptr));
  PetscCall(assemble_matrix(geometry, &inputs.H));
  PetscCall(simulate_data(geometry, inputs.H, &truth, &inputs.d));

  vi_problem *problem = vi_problem_create();
  vi_petsc_result result = {};
  vi_error error;
  const size_t shape[] = {(size_t)geometry.slices, (size_t)geometry.side, (size_t)geometry.side};
  const double start_time = MPI_Wtime();
  vi_status status = vi_petsc_differences(inputs.H, 3, shape, &inputs.L, &error);
  if (status == VI_OK)
    status = vi_petsc_solve(problem, inputs, &result, &error);
  if (status == VI_OK)
    PetscCall(print_summary(&result, truth, MPI_Wtime() - start_time));
  else
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "%s\n", error.message));

  vi_petsc_result_free(&result);
  vi_problem_free(problem);
  PetscCall(MatDestroy(&inputs.H));
  PetscCall(MatDestroy(&inputs.L));
  PetscCall(VecDestroy(&inputs.d));
  PetscCall(VecDestroy(&truth));
  PetscCall(PetscFinalize());
  return status == VI_OK ? 0 : 1;
}

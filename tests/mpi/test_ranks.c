/* Uneven layouts, shell matrices and failures on one rank. It runs on three ranks, and rank 1 owns no rows or
 * columns. */
#include <math.h>
#include <string.h>
#include <varinv/petsc.h>

static constexpr int SIZE = 400;
static constexpr int HALF_BANDWIDTH = 6;

static int failure_count, reduction_count;

#define CHECK(condition)                                                                                     \
  (failure_count +=                                                                                          \
   !(condition) && fprintf(stderr, "rank %d, line %d: %s\n", PetscGlobalRank, __LINE__, #condition))

/* MPI's profiling interface lets this program intercept and count the reductions. */
#undef MPI_Allreduce
int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                  MPI_Comm comm) {
  reduction_count++;
  return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
}

static double get_matrix_entry(PetscInt i, PetscInt j) {
  return abs(i - j) <= HALF_BANDWIDTH ? exp(-(i - j) * (i - j) / 8.0) : 0;
}

static double simulate_datum(PetscInt i, bool has_outliers) {
  double sum = 0.2 * (fmod(fabs(sin(i + 1.0)) * 1e6, 1) + fmod(fabs(cos(i + 1.0)) * 1e6, 1) - 1) +
               (has_outliers && i % 37 == 5 ? 4 : 0);
  for (PetscInt j = 0; j < SIZE; j++)
    sum += get_matrix_entry(i, j) * sin(j / 20.0);
  return sum;
}

/* Rank 0 owns the first `rows` rows and `cols` columns, and rank 2 owns the rest. */
static vi_petsc_inputs make_inputs(MPI_Comm comm, PetscInt rows, PetscInt cols, bool has_outliers) {
  const int rank = comm == PETSC_COMM_SELF ? 0 : PetscGlobalRank;
  vi_petsc_inputs in = {};
  PetscInt first, end;
  MatCreateAIJ(comm, (PetscInt[]){rows, 0, SIZE - rows}[rank], (PetscInt[]){cols, 0, SIZE - cols}[rank], SIZE,
               SIZE, 2 * HALF_BANDWIDTH + 1, nullptr, 2 * HALF_BANDWIDTH + 1, nullptr, &in.H);
  MatCreateVecs(in.H, nullptr, &in.d);
  MatGetOwnershipRange(in.H, &first, &end);
  for (PetscInt i = first; i < end; i++) {
    VecSetValue(in.d, i, simulate_datum(i, has_outliers), INSERT_VALUES);
    for (PetscInt j = PetscMax(i - HALF_BANDWIDTH, 0); j <= PetscMin(i + HALF_BANDWIDTH, SIZE - 1); j++)
      MatSetValue(in.H, i, j, get_matrix_entry(i, j), INSERT_VALUES);
  }
  CHECK(!(MatAssemblyBegin(in.H, MAT_FINAL_ASSEMBLY) || MatAssemblyEnd(in.H, MAT_FINAL_ASSEMBLY) ||
          VecAssemblyBegin(in.d) || VecAssemblyEnd(in.d)));
  CHECK(vi_petsc_differences(in.H, 1, (size_t[]){SIZE}, &in.L, nullptr) == VI_OK);
  return in;
}

static void free_inputs(vi_petsc_inputs in) {
  CHECK(!(MatDestroy(&in.H) || MatDestroy(&in.L) || VecDestroy(&in.d)));
}

static double get_entry(Vec vector, PetscInt index) {
  double value;
  VecGetValues(vector, 1, &index, &value);
  return value;
}

typedef struct {
  Mat matrix;
  int call_count, failing_call;
} shell_context;

static PetscErrorCode apply_shell(Mat shell_matrix, Vec in, Vec out, bool adjoint) {
  shell_context *context;
  PetscCall(MatShellGetContext(shell_matrix, &context));
  PetscCall((adjoint ? MatMultTranspose : MatMult)(context->matrix, in, out));
  PetscCheck(++context->call_count != context->failing_call, PETSC_COMM_SELF, PETSC_ERR_USER,
             "injected failure");
  return 0;
}

static PetscErrorCode apply_forward(Mat shell_matrix, Vec x, Vec y) {
  return apply_shell(shell_matrix, x, y, false);
}

static PetscErrorCode apply_adjoint(Mat shell_matrix, Vec y, Vec x) {
  return apply_shell(shell_matrix, y, x, true);
}

static vi_status solve_with_shell(shell_context *context, vi_problem *problem, vi_petsc_inputs in,
                                  vi_petsc_result *result, vi_error *error) {
  PetscInt rows, cols;
  MatGetLocalSize(context->matrix = in.H, &rows, &cols);
  MatCreateShell(PETSC_COMM_WORLD, rows, cols, SIZE, SIZE, context, &in.H);
  MatShellSetOperation(in.H, MATOP_MULT, (void (*)())apply_forward);
  MatShellSetOperation(in.H, MATOP_MULT_TRANSPOSE, (void (*)())apply_adjoint);
  const vi_status status = vi_petsc_solve(problem, in, result, error);
  MatDestroy(&in.H);
  return status;
}

static void test_layout_matches_single_rank(vi_problem *problem, PetscInt rows, PetscInt cols,
                                            bool has_outliers) {
  const vi_petsc_inputs serial_inputs = make_inputs(PETSC_COMM_SELF, SIZE, SIZE, has_outliers);
  const vi_petsc_inputs distributed_inputs = make_inputs(PETSC_COMM_WORLD, rows, cols, has_outliers);
  vi_petsc_result expected, actual;
  vi_error error = {};
  shell_context context = {};
  PetscInt first, end;
  CHECK(vi_petsc_solve(problem, serial_inputs, &expected, &error) == VI_OK);
  reduction_count = 0;
  if (solve_with_shell(&context, problem, distributed_inputs, &actual, &error) != VI_OK)
    MPI_Abort(PETSC_COMM_WORLD, fprintf(stderr, "%s\n", error.message));
  CHECK(reduction_count < 3 * context.call_count);
  CHECK(strcmp(actual.info.noise, has_outliers ? "t" : "gaussian") == 0);
  CHECK(fabs(actual.sigma.mean - expected.sigma.mean) < 0.05 * expected.sigma.sd);
  VecGetOwnershipRange(actual.mean, &first, &end);
  for (PetscInt j = first; j < end; j++)
    CHECK(fabs(get_entry(actual.mean, j) - get_entry(expected.mean, j)) +
              fabs(get_entry(actual.sd, j) - get_entry(expected.sd, j)) <
          0.03 * get_entry(expected.sd, j));
  VecGetOwnershipRange(actual.outliers, &first, &end);
  for (PetscInt i = first; i < end; i++)
    CHECK(get_entry(actual.outliers, i) == (has_outliers && i % 37 == 5));
  vi_petsc_result_free(&expected);
  vi_petsc_result_free(&actual);
  free_inputs(serial_inputs);
  free_inputs(distributed_inputs);
}

static bool cancel_after_countdown(void *call_count, const char *, double) {
  return --*(int *)call_count > 0;
}

static void test_failure_on_one_rank(vi_problem *problem) {
  vi_petsc_inputs in = make_inputs(PETSC_COMM_WORLD, 150, 250, true);
  vi_petsc_result result;
  vi_error error;
  for (int call = 1; call < 6000; call += 1 + call / 2) {
    CHECK(solve_with_shell(&(shell_context){.failing_call = PetscGlobalRank == call % 3 ? call : 0}, problem,
                           in, &result, &error) == VI_ERROR_INPUT);
    CHECK(strstr(error.message, "injected failure") && !result.mean);
  }
  vi_set_monitor(problem, PetscGlobalRank == 1 ? cancel_after_countdown : nullptr, &(int){40});
  CHECK(vi_petsc_solve(problem, in, &result, &error) == VI_CANCELLED &&
        strstr(error.message, "on rank 1: cancelled"));
  vi_set_monitor(problem, nullptr, nullptr);
  vi_set(problem, "noise", PetscGlobalRank == 2 ? "gaussian" : nullptr, nullptr);
  CHECK(vi_petsc_solve(problem, in, &result, &error) == VI_ERROR_INPUT &&
        strstr(error.message, "out of step"));
  vi_petsc_inputs mismatched_inputs = make_inputs(PETSC_COMM_WORLD, 151, 250, true);
  CHECK(vi_petsc_solve(problem, (vi_petsc_inputs){in.H, mismatched_inputs.d}, &result, &error) ==
            VI_ERROR_INPUT &&
        strstr(error.message, "with 151 here"));
  free_inputs(in);
  free_inputs(mismatched_inputs);
}

int main(int argc, char **argv) {
  PetscCall(PetscInitialize(&argc, &argv, nullptr, nullptr));
  vi_problem *problem = vi_problem_create();
  vi_set(problem, "draws", "24", nullptr);
  test_layout_matches_single_rank(problem, 150, 250, false);
  test_layout_matches_single_rank(problem, 0, SIZE, true);
  test_failure_on_one_rank(problem);
  vi_problem_free(problem);
  return PetscFinalize() || failure_count > 0;
}

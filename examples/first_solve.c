/* Solves d = Hx + noise for three unknowns from five data, and prints the posterior means and sds. */
#include <stdio.h>
#include <varinv/varinv.h>

enum { DATA_COUNT = 5, UNKNOWN_COUNT = 3 };

static const double MATRIX[DATA_COUNT * UNKNOWN_COUNT] = {1, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1, 1, 0, 0, 1};
static const double DATA[DATA_COUNT] = {1.02, 2.97, 6.01, 5.03, 2.98};

static vi_status solve_problem(vi_problem *problem, vi_result **result, vi_error *error) {
  vi_status status = vi_set_array(problem, VI_MATRIX, vi_row_major(MATRIX, DATA_COUNT, UNKNOWN_COUNT), error);
  if (status == VI_OK)
    status = vi_set(problem, "prior", "diff1", error);
  if (status == VI_OK)
    status = vi_solve(problem, vi_vector(DATA, DATA_COUNT), result, error);
  return status;
}

int main() {
  vi_error error = {.status = VI_ERROR_MEMORY, .message = "out of memory"};
  vi_problem *problem = vi_problem_create();
  vi_result *result = nullptr;
  const vi_status status = problem ? solve_problem(problem, &result, &error) : error.status;
  if (status == VI_OK)
    for (size_t j = 0; j < UNKNOWN_COUNT; j++)
      printf("x%zu = %.3f +- %.3f\n", j + 1, vi_result_mean(result)[j], vi_result_sd(result)[j]);
  else
    fprintf(stderr, "%s\n", error.message);
  vi_result_free(result);
  vi_problem_free(problem);
  return status == VI_OK ? 0 : 1;
}

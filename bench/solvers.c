/* Complete solves in C, which the benchmarks time through ctypes. Each starts from H and d, with nothing
 * cached. */
#include <cblas.h>
#include <stdlib.h>
#include <string.h>
#include <varinv/varinv.h>

#define __GSL_CBLAS_H__ /* NOLINT: OpenBLAS's header replaces GSL's. */
#include <gsl/gsl_multifit.h>

static constexpr size_t GCV_GRID_SIZE = 200;

/* `draws` is indexed by variable, then chain, then draw. */
static void copy_draws(vi_result *result, double *draws) {
  const size_t chain_count = vi_result_chains(result)->count;
  for (size_t chain = 0; chain < chain_count; chain++) {
    const vi_array values = vi_result_chain(result, chain);
    for (size_t variable = 0; variable < values.cols; variable++)
      memcpy(draws + (variable * chain_count + chain) * values.rows,
             values.values + variable * values.col_stride, values.rows * sizeof *draws);
  }
}

/* NOLINTBEGIN(misc-use-internal-linkage): Python calls these. */
const char *get_blas_core_name() { return openblas_get_corename(); }

/* `options` alternates names and values, and ends with nullptr. `matrix` is row-major, and each data set is
 * contiguous. The outputs are those of the first set; `lower` and `draws` are computed only if they are not
 * nullptr. Returns the engine's name, or nullptr on an error. */
const char *solve_varinv(const double *matrix, size_t rows, size_t cols, const double *data, size_t set_count,
                         const char *const *options, double *mean, double *sd, double *lower, double *draws,
                         vi_error *error) {
  vi_problem *problem = vi_problem_create();
  vi_result **results = calloc(set_count, sizeof(vi_result *));
  vi_status status = vi_set_array(problem, VI_MATRIX, vi_row_major(matrix, rows, cols), error);
  for (; *options && status == VI_OK; options += 2)
    status = vi_set(problem, options[0], options[1], error);
  if (status == VI_OK)
    status = vi_solve_each(problem, vi_column_major(data, rows, set_count), results, error);
  const char *engine = nullptr;
  if (status == VI_OK) {
    engine = vi_result_info(results[0])->engine;
    memcpy(mean, vi_result_mean(results[0]), cols * sizeof *mean);
    memcpy(sd, vi_result_sd(results[0]), cols * sizeof *sd);
    const double *endpoints;
    if (lower && vi_result_vector(results[0], VI_LOWER, &endpoints, error) == VI_OK)
      memcpy(lower, endpoints, cols * sizeof *lower);
    if (draws)
      copy_draws(results[0], draws);
  }
  for (size_t set = 0; set < set_count; set++)
    vi_result_free(results[set]);
  free(results);
  vi_problem_free(problem);
  return engine;
}

/* Tikhonov regularisation by GSL's SVD, with the parameter chosen by GCV. It computes no sds, and needs rows
 * >= cols. */
void solve_gsl(const double *matrix, size_t rows, size_t cols, const double *data, double *mean) {
  gsl_matrix_const_view design = gsl_matrix_const_view_array(matrix, rows, cols);
  gsl_vector_const_view observations = gsl_vector_const_view_array(data, rows);
  gsl_vector_view solution = gsl_vector_view_array(mean, cols);
  gsl_multifit_linear_workspace *workspace = gsl_multifit_linear_alloc(rows, cols);
  gsl_vector *parameters = gsl_vector_alloc(GCV_GRID_SIZE);
  gsl_vector *gcv_values = gsl_vector_alloc(GCV_GRID_SIZE);
  double best_parameter, best_gcv, residual_norm, solution_norm;
  gsl_multifit_linear_svd(&design.matrix, workspace);
  gsl_multifit_linear_gcv(&observations.vector, parameters, gcv_values, &best_parameter, &best_gcv,
                          workspace);
  gsl_multifit_linear_solve(best_parameter, &design.matrix, &observations.vector, &solution.vector,
                            &residual_norm, &solution_norm, workspace);
  gsl_vector_free(gcv_values);
  gsl_vector_free(parameters);
  gsl_multifit_linear_free(workspace);
}
/* NOLINTEND(misc-use-internal-linkage) */

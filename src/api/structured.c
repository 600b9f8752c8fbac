/* The public setters for a structured H or L: sparse matrices, callbacks, convolutions and distributed
 * operators. */
#include "api/problem.h"

#include "base/text.h"
#include <limits.h>

static vi_status check_role_and_shape(vi_context *cx, vi_array_role role, size_t rows, size_t cols) {
  if (role != VI_MATRIX && role != VI_PRIOR_MATRIX)
    return VI_INPUT_ERROR(cx, "only H and the prior's matrix may be sparse or operators");
  if (rows > INT_MAX || cols > INT_MAX)
    return VI_INPUT_ERROR(cx, "the matrix has an extent above %d", INT_MAX);
  return VI_OK;
}

vi_status vi_set_sparse(vi_problem *problem, vi_array_role role, vi_sparse_matrix matrix, vi_error *error) {
  vi_context cx = {.error = error};
  VI_TRY(check_role_and_shape(&cx, role, matrix.rows, matrix.cols));
  if (matrix.starts && matrix.rows * matrix.cols == 0)
    return VI_INPUT_ERROR(&cx, "the sparse matrix is empty");
  problem->sparse[role != VI_MATRIX] = matrix;
  vi_invalidate_cache(problem);
  return VI_OK;
}

vi_status vi_set_operator(vi_problem *problem, vi_array_role role, vi_linear_operator callbacks,
                          vi_error *error) {
  vi_context cx = {.error = error};
  VI_TRY(check_role_and_shape(&cx, role, callbacks.rows, callbacks.cols));
  if (callbacks.apply &&
      (!callbacks.adjoint || (callbacks.rows * callbacks.cols == 0 && !problem->ranks.reduce)))
    return VI_INPUT_ERROR(&cx, "an operator needs its rows, its columns and its adjoint");
  problem->callbacks[role != VI_MATRIX] = callbacks;
  vi_invalidate_cache(problem);
  return VI_OK;
}

vi_status vi_set_psf(vi_problem *problem, const double *values, size_t axes, const size_t *shape,
                     vi_error *error) {
  vi_context cx = {.error = error};
  vi_psf psf = {.values = values, .axes = values ? axes : 0};
  if (values && (axes == 0 || axes > VI_MAX_AXES))
    return VI_INPUT_ERROR(&cx, "a psf has one to three dimensions, not %zu", axes);
  for (size_t axis = 0; axis < psf.axes; axis++) {
    if (shape[axis] == 0)
      return VI_INPUT_ERROR(&cx, "the psf is empty");
    psf.shape[axis] = shape[axis];
  }
  problem->psf = psf;
  vi_invalidate_cache(problem);
  return VI_OK;
}

size_t vi_count_matrices(const vi_problem *problem, vi_array_role role, size_t *rows, size_t *cols) {
  const vi_array dense = problem->arrays[role];
  const vi_sparse_matrix sparse = problem->sparse[role != VI_MATRIX];
  const vi_linear_operator callbacks = problem->callbacks[role != VI_MATRIX];
  vi_matrix shape = {};
  if (dense.values)
    shape = (vi_matrix){.rows = dense.rows, .cols = dense.cols};
  else if (sparse.starts)
    shape = (vi_matrix){.rows = sparse.rows, .cols = sparse.cols};
  else if (callbacks.apply)
    shape = (vi_matrix){.rows = callbacks.rows, .cols = callbacks.cols};
  if (rows)
    *rows = shape.rows;
  if (cols)
    *cols = shape.cols;
  return (size_t)(dense.values != nullptr) + (sparse.starts != nullptr) + (callbacks.apply != nullptr);
}

bool vi_is_structured(const vi_problem *problem) {
  return problem->psf.values || problem->sparse[0].starts || problem->callbacks[0].apply;
}

void vi_set_ranks(vi_problem *problem, vi_ranks ranks) {
  problem->ranks = ranks;
  vi_invalidate_cache(problem);
}

/* Returns a description of the first feature that a distributed problem does not support, or nullptr. */
static const char *find_unsupported_feature(const vi_problem *problem, size_t data_set_count) {
  const vi_options *options = &problem->options;
  const vi_array *arrays = problem->arrays;
  if (!problem->callbacks[0].apply || arrays[VI_PRIOR_MATRIX].values || problem->sparse[1].starts)
    return "matrices that are not operators";
  if (options->settings.engine != VI_ENGINE_AUTO && options->settings.engine != VI_ENGINE_KRYLOV)
    return "any engine but krylov";
  if (options->prior && !problem->callbacks[1].apply && vi_find_choice("identity|sparse", options->prior) < 0)
    return "a built-in prior that joins neighbours; give L";
  if (options->penalties.count)
    return "--penalty";
  if (options->shape || options->grid || options->ends || arrays[VI_GRID].values)
    return "--shape, --grid or --ends";
  if (options->extra || arrays[VI_EXTRA].values)
    return "extra columns";
  if (options->area || options->functional || arrays[VI_FUNCTIONALS].values)
    return "derived quantities";
  if (options->columns || options->where || options->by || options->each || options->mask ||
      options->decimal || data_set_count > 1)
    return "the options for tables, or several data sets";
  if (arrays[VI_NOISE_GROUPS].values)
    return "noise groups";
  return nullptr;
}

vi_status vi_check_ranks(vi_context *cx, const vi_problem *problem, size_t sets) {
  const char *feature = problem->ranks.reduce ? find_unsupported_feature(problem, sets) : nullptr;
  return feature ? VI_INPUT_ERROR(cx, "a problem on several ranks does not take %s", feature) : VI_OK;
}

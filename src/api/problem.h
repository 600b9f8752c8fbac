/* The public problem handle, as the layers above see it. */
#ifndef VI_API_PROBLEM_H
#define VI_API_PROBLEM_H

#include "api/option_values.h"
#include "api/options.h"
#include "assess/derived.h"

/* A model with the quantities that it reports. The model's pool owns it. */
typedef struct {
  vi_model model;
  vi_quantity_list quantities;
  const char *distribution; /* the kernel's edge_sensitive_quantities */
  bool has_peaks;
  vi_axis_labels words;
  const double *positions;        /* t; or nullptr */
  const struct vi_kernel *kernel; /* or nullptr */
  const struct vi_kernel_spec *spec;
  size_t first_parameter_index; /* of the unknowns that are the coefficients of the kernel's parameters */
  const struct vi_kronecker_model *factors; /* of H, for a kernel with two axes; else nullptr */
  vi_grid axes[2];                          /* of the unknowns, for a kernel with two axes */
} vi_setup;

/* What the file reader knows of the rows. Setting any array clears it. */
typedef struct {
  const char *group_labels; /* if not nullptr, each noise group's number is the offset of its name in this */
  const size_t *row_number;
  bool stacked, relative_sigmas;
  /* For --shared: set k has the rows, or the real parts, from set_starts[k] to set_starts[k + 1] - 1. */
  const char *const *set_names;
  const size_t *set_starts;
  size_t set_count;
} vi_row_source;

typedef struct {
  vi_monitor monitor;
  void *user;
  double min_interval, next_call;
  const char *stage; /* with the time and the fraction done at its first call, and the current fraction */
  double since, first_done, done;
} vi_rate_limiter;

typedef struct {
  const double *values;
  size_t axes, shape[VI_MAX_AXES];
  bool is_raw; /* it was read from unsigned integers or from an image file */
} vi_psf;

/* At most one form is set. */
typedef struct {
  vi_array dense;
  vi_sparse_matrix sparse;
} vi_penalty_matrix;

struct vi_problem {
  vi_pool *pool; /* owns the options' text, and arrays that were read or generated */
  vi_options options;
  vi_array arrays[VI_ARRAY_ROLES];
  vi_forward forward;
  vi_sparse_matrix sparse[2]; /* H and L */
  vi_linear_operator callbacks[2];
  vi_penalty_matrix penalty_matrices[VI_MAX_PENALTIES]; /* of the --penalty options that are matrices */
  vi_psf psf;
  vi_ranks ranks;    /* all zeros for a whole problem */
  bool forces_dense; /* for a second attempt, after an implicit engine failed */
  const char *const *variable_names;
  size_t variable_count;
  const char *default_prior; /* a demo's, in place of the default */
  vi_row_source source;
  vi_rate_limiter *rate_limiter; /* which copies of the problem share */

  /* The last model and its factorisation. */
  vi_pool cache;
  const vi_setup *setup;
  vi_workspace workspace;
};

static inline bool vi_is_nonlinear(const vi_problem *problem) {
  return problem->options.model || problem->forward.evaluate;
}

/* The number of ways in which H or L is given, as a matrix of any kind. The extents may be nullptr. */
size_t vi_count_matrices(const vi_problem *problem, vi_array_role role, size_t *rows, size_t *cols);

/* True if a value of --penalty names a built-in term, with or without an axis, and so is not a file name. */
bool vi_is_built_in_penalty(const char *text);

/* True if H is sparse, callbacks or a convolution. */
bool vi_is_structured(const vi_problem *problem);

/* Rejects features that need more communication than reductions. */
vi_status vi_check_ranks(vi_context *cx, const vi_problem *problem, size_t sets);

/* Drops the last model and its factorisation. */
void vi_invalidate_cache(vi_problem *problem);

vi_context vi_make_problem_context(const vi_problem *problem, vi_error *error);

/* The threads that a job of this many operations should use; 0 leaves that to OpenMP. */
size_t vi_get_thread_count(const vi_options *options, double work);

#endif

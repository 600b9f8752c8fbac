/* One data set with one variant of a kernel's model, and its fit with the nuisance parameters integrated out.
 */
#ifndef VI_API_KERNEL_MODEL_H
#define VI_API_KERNEL_MODEL_H

#include "api/builder.h"
#include "api/result.h"
#include "engine/spectral/bvls.h"

/* It owns nothing, and may be copied. */
typedef struct {
  vi_problem problem; /* a copy without a cache, whose options the variant may change */
  vi_matrix data;     /* one contiguous column */
  vi_kernel_spec spec;
  vi_pilot_estimate estimate; /* whose spec is unset */
} vi_kernel_model;

static inline void vi_free_scoped_result(vi_result **result) { vi_result_free(*result); }

/* Declares a result that is freed at the end of the enclosing block. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define VI_SCOPED_RESULT(name) [[gnu::cleanup(vi_free_scoped_result)]] vi_result *name = nullptr

static inline void vi_swap_results(vi_result **a, vi_result **b) {
  vi_result *saved = *a;
  *a = *b;
  *b = saved;
}

/* The model with Gaussian noise, second differences and no bounds, whose evidence has a closed form. */
vi_kernel_model vi_make_conjugate_variant(vi_kernel_model model);

/* `owner` retains the setup. */
vi_status vi_create_kernel_setup(vi_context *cx, vi_pool *owner, const vi_kernel_model *model,
                                 const vi_setup **setup);

/* Replaces `data` by a copy less the model's data_offset, if it has one. */
vi_status vi_subtract_data_offset(vi_context *cx, vi_pool *pool, const vi_model *model, vi_matrix *data);

/* Each of these three replaces `*result`, which may be nullptr, and which the caller frees even after a
 * failure. The result is not finalised. The first holds the parameters at their values. The second integrates
 * out those of a named kernel by iterated linearisation, and the third those of a formula by quadrature. */
vi_status vi_fit_kernel_setup(vi_context *cx, const vi_kernel_model *model, const vi_setup *setup,
                              vi_result **result);
vi_status vi_fit_linearised_kernel(vi_context *cx, vi_kernel_model model, vi_result **result);
vi_status vi_integrate_formula_parameters(vi_context *cx, vi_kernel_model model, vi_result **result);

/* The same as the first, for the model's own setup. */
vi_status vi_fit_kernel_model(vi_context *cx, const vi_kernel_model *model, vi_result **result);

/* Gives the result a copy of its setup that also reports these statistics. */
vi_status vi_add_result_statistics(vi_context *cx, vi_result *result, const vi_statistic *statistics,
                                   size_t count);

/* The posterior mean of an extra coefficient. `index` counts all unknowns. */
vi_status vi_compute_coefficient_mean(vi_context *cx, vi_solution *solution, size_t index, double *mean);

/* Whitened least squares with bounds, which is the pilot of every choice that a kernel's model needs. */
typedef struct {
  vi_bvls_problem problem;
  double *lower, *upper; /* initially x >= 0, and the model's own for z */
  double *unknowns;
  double row_count;
} vi_bounded_pilot;

/* `column`, unless nullptr, is appended to the model's extra columns. The pilot has no penalty. */
vi_status vi_create_bounded_pilot(vi_context *cx, vi_pool *pool, const vi_kernel_model *source,
                                  const vi_model *model, const double *column, vi_bounded_pilot *pilot);
vi_status vi_solve_bounded_pilot(vi_context *cx, const vi_bounded_pilot *pilot, double *misfit);

/* The gain in log likelihood from one misfit to a lower one, if sigma is free. */
static inline double vi_compute_misfit_gain(const vi_bounded_pilot *pilot, double from, double to) {
  return pilot->row_count / 2 * log(from / to);
}

#endif

/* The steps that turn a problem's options and arrays into a model. */
#ifndef VI_API_BUILDER_H
#define VI_API_BUILDER_H

#include "api/arrays.h"
#include "api/setup.h"
#include "base/text.h"
#include "kernels/kernel.h"

typedef struct {
  vi_pool *pool;
  const vi_problem *problem;
  const vi_options *options;
  size_t rows;
  const double *t;
  vi_kernel_spec choice; /* whose kernel is nullptr for a given matrix */
  /* The first extra columns: the kernel's own, and then one for each of its parameters. */
  const vi_extra_column *kernel_extras[VI_MAX_KERNEL_EXTRA_COLUMNS + VI_MAX_KERNEL_PARAMETERS];
  size_t kernel_extra_count;
  vi_model *model;
  vi_differences differences; /* the grid and the ends of the built-in penalties */
  vi_operator map;            /* H, unless it is a dense matrix for a dense engine */
  bool is_implicit;           /* an implicit engine solves it */
  bool uses_cholesky;
} vi_builder;

/* In this order. `data` is one data set. */
vi_status vi_build_matrices(vi_context *cx, vi_builder *builder, vi_matrix data, vi_pilot_estimate extent);
vi_status vi_build_noise(vi_context *cx, const vi_builder *builder, vi_matrix data);
vi_status vi_build_prior(vi_context *cx, const vi_builder *builder);
vi_status vi_build_quantities(vi_context *cx, const vi_builder *builder, vi_quantity_list *list);

/* For a kernel. The first step precedes vi_build_matrices, which takes the second. That fills the kernel's
 * extra columns, and replaces the model by its tangent at `unknowns`, which may be nullptr before any fit. */
vi_status vi_build_kernel_spec(vi_context *cx, vi_builder *builder);
vi_status vi_linearise_kernel(vi_context *cx, const vi_builder *builder, vi_matrix data,
                              const double *unknowns);

static inline size_t vi_get_first_parameter_index(const vi_builder *builder) {
  return builder->model->grid.size + builder->kernel_extra_count - builder->choice.parameter_count;
}

/* A parameter's extra coefficient is its difference from this value. A bound at zero is thus a sign
 * constraint. */
static inline double vi_get_parameter_origin(const vi_kernel_parameter *parameter) {
  return parameter->lower == 0 ? 0 : parameter->value;
}

/* True if x is a distribution on one axis. */
bool vi_has_peaks(const vi_builder *builder);

/* For an H that is not dense, or an implicit engine. vi_build_matrices takes the first two steps.
 */
vi_status vi_build_operator(vi_context *cx, vi_builder *builder);
vi_status vi_select_engine_family(vi_context *cx, vi_builder *builder);
vi_status vi_build_system(vi_context *cx, const vi_builder *builder);

/* Each checks what it is given. The shares are those of the rows and of the columns. */
vi_status vi_wrap_sparse_matrix(vi_context *cx, vi_pool *pool, vi_sparse_matrix given, const char *name,
                                vi_operator *map);
vi_status vi_wrap_callback_operator(vi_context *cx, vi_pool *pool, vi_linear_operator given,
                                    const vi_share *shares, const char *name, vi_operator *map);

bool vi_has_bounds(const vi_builder *builder);
const char *vi_get_default_prior(const vi_builder *builder);

/* Sets `differences`, after the kernel or the psf is known. */
vi_status vi_parse_differences(vi_context *cx, vi_builder *builder);

/* Reads --points, --spacing and --cell-weights into the model. */
vi_status vi_build_field_options(vi_context *cx, const vi_builder *builder);

/* The prior for the --penalty options. */
vi_status vi_build_penalties(vi_context *cx, const vi_builder *builder, vi_prior_form form);

/* For a nonlinear model. vi_build_matrices takes the first two steps, and vi_build_prior the others. */
vi_status vi_build_forward(vi_context *cx, vi_builder *builder);
vi_status vi_add_parameter_bounds(vi_context *cx, const vi_builder *builder, vi_matrix table);
void vi_clip_start(const vi_builder *builder);

/* Splits NAME=VALUE. */
vi_status vi_split_assignment(vi_context *cx, vi_pool *pool, const char *option, const char *text,
                              const char **name, const char **value);

/* True if the kernel, which may be nullptr, bounds x at zero and no option removes that bound. */
bool vi_is_nonneg_by_default(const vi_problem *problem, const vi_kernel *kernel);

/* An option that names a file is served by an array, which the file reader sets. */
vi_status vi_reject_unread_file(vi_context *cx, const char *option, const char *value);

#endif

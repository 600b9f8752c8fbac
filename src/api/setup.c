#include "api/setup.h"

#include "api/device.h"
#include "api/two_axes.h"
#include <string.h>

vi_status vi_reject_unread_file(vi_context *cx, const char *option, const char *value) {
  return VI_INPUT_ERROR(
      cx,
      "--%s '%s' is not one of its values; a file is read by vi_job_read, and an array is given "
      "with vi_set_array",
      option, value);
}

static bool has_negative_entry(vi_matrix matrix) {
  for (size_t j = 0; j < matrix.cols; j++)
    for (size_t i = 0; i < matrix.rows; i++)
      if (VI_AT(matrix, i, j) < 0)
        return true;
  return false;
}

/* False for callbacks, whose entries are unknown. */
static bool has_nonneg_image(const vi_builder *builder) {
  const vi_model *model = builder->model;
  const vi_psf *psf = &builder->problem->psf;
  const vi_csr_matrix *sparse = vi_get_sparse_matrix(&builder->map);
  if (!model->bounds.low || model->extra.cols > 0 ||
      has_negative_entry(vi_as_column(model->bounds.low, model->matrix.cols)))
    return false;
  if (psf->values)
    return !has_negative_entry(
        vi_as_column(psf->values, vi_count_elements(vi_make_extents(psf->axes, psf->shape))));
  if (sparse)
    return !has_negative_entry(vi_as_column(sparse->value, sparse->row_start[sparse->rows]));
  return model->matrix.values && !has_negative_entry(model->matrix);
}

static vi_status build_model(vi_context *cx, vi_builder *builder, vi_matrix data, vi_pilot_estimate extent,
                             vi_setup *result) {
  VI_TRY(vi_build_matrices(cx, builder, vi_view_columns(data, 0, 1), extent));
  VI_TRY(vi_choose_device(cx, builder, data.cols));
  VI_TRY(vi_build_noise(cx, builder, data));
  VI_TRY(vi_build_prior(cx, builder));
  if (builder->is_implicit)
    VI_TRY(vi_build_system(cx, builder));
  VI_TRY(vi_build_quantities(cx, builder, &result->quantities));
  VI_TRY(vi_check_allocation(cx, builder->pool));
  result->model.has_nonneg_image = has_nonneg_image(builder);
  return VI_OK;
}

vi_status vi_create_setup(vi_context *cx, vi_pool *owner, const vi_problem *problem, vi_matrix data,
                          vi_pilot_estimate extent, const vi_setup **setup) {
  vi_pool *pool = vi_create_pool(owner);
  vi_setup *result = VI_NEW(pool, vi_setup, 1);
  vi_kernel_spec *spec = VI_NEW(pool, vi_kernel_spec, 1);
  vi_retain_pool(pool, problem->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  result->model.pool = pool;
  vi_builder builder = {pool, problem, &problem->options, data.rows, .model = &result->model};
  VI_TRY(vi_copy_validated_vector(cx, pool, problem->arrays[VI_POINTS], "t", data.rows, false, &builder.t));
  if (extent.spec)
    builder.choice = *extent.spec;
  else if (!vi_is_nonlinear(problem))
    VI_TRY(vi_build_kernel_spec(cx, &builder));
  if (builder.choice.kernel && builder.choice.kernel->has_two_axes)
    VI_TRY(vi_build_two_axis_setup(cx, &builder, result));
  else
    VI_TRY(build_model(cx, &builder, data, extent, result));
  result->distribution = builder.choice.kernel ? builder.choice.kernel->edge_sensitive_quantities : nullptr;
  result->has_peaks = result->factors || vi_has_peaks(&builder);
  result->spec = memcpy(spec, &builder.choice, sizeof *spec);
  result->first_parameter_index = vi_get_first_parameter_index(&builder);
  result->words = builder.choice.kernel ? builder.choice.kernel->labels : (vi_axis_labels){};
  result->kernel = builder.choice.kernel;
  result->positions = builder.t;
  *setup = result;
  return VI_OK;
}

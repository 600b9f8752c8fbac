#include "model/nonlinear/fixed_parameters.h"

typedef struct {
  vi_forward full;
  const vi_parameter_map *map;
  size_t row_count;
} restricted_model;

static int evaluate_values(void *user, size_t count, const double *x, double *values) {
  VI_SCRATCH(scratch);
  const restricted_model *model = user;
  const vi_matrix parameters = vi_allocate_matrix(&scratch, model->map->count, count);
  if (!parameters.values)
    return VI_FORWARD_STOP;
  for (size_t k = 0; k < count; k++)
    vi_expand_parameters(model->map, 0, x + k * model->map->unknown_count, vi_get_column(parameters, k));
  return model->full.evaluate(model->full.user, count, parameters.values, values);
}

static int evaluate_jacobian(void *user, const double *x, double *jacobian) {
  VI_SCRATCH(scratch);
  const restricted_model *model = user;
  const vi_parameter_map *map = model->map;
  double *parameters = vi_allocate_doubles(&scratch, map->count);
  const vi_matrix full = vi_allocate_zero_matrix(&scratch, map->count, model->row_count);
  const vi_matrix restricted = vi_as_matrix(jacobian, map->unknown_count, model->row_count);
  if (!parameters || !full.values)
    return VI_FORWARD_STOP;
  vi_expand_parameters(map, 0, x, parameters);
  const int status = model->full.jacobian(model->full.user, parameters, full.values);
  for (size_t k = 0; k < map->count; k++)
    if (!map->items[k].is_fixed)
      vi_copy_matrix(vi_view_rows(full, k, 1), vi_view_rows(restricted, map->items[k].first_unknown, 1));
  return status;
}

vi_status vi_fix_callback_parameters(vi_context *cx, vi_pool *pool, const vi_parameter_map *map,
                                     size_t row_count, vi_forward *forward) {
  if (forward->jvp || forward->sparse_jacobian)
    return VI_INPUT_ERROR(cx, "--fix needs a dense Jacobian or none, not jvp and vjp or a sparse one");
  restricted_model *model = VI_NEW(pool, restricted_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = (restricted_model){.full = *forward, .map = map, .row_count = row_count};
  *forward = (vi_forward){.unknown_count = map->unknown_count,
                          .evaluate = evaluate_values,
                          .jacobian = model->full.jacobian ? evaluate_jacobian : nullptr,
                          .user = model,
                          .thread_safe = model->full.thread_safe,
                          .seconds = model->full.seconds};
  return VI_OK;
}

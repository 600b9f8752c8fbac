#include "infer/large/row_variance.h"

vi_status vi_get_row_variances(vi_context *cx, vi_pool *pool, const vi_implicit_posterior *field,
                               size_t component_index, vi_weights *variances) {
  const vi_implicit_component *component = &field->components[component_index];
  *variances = component->moments.row_variance;
  if (variances->each || !field->system.engine->defers_row_variances)
    return VI_OK;
  VI_SCRATCH(scratch);
  const size_t row_count = field->system.operators[VI_DATA_ROWS].rows;
  double *values = vi_allocate_doubles(pool, row_count);
  vi_system_solver *solver;
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_system_solver(cx, &scratch, &field->system, &solver));
  VI_TRY(vi_set_solver_weights(cx, solver, component->weights));
  VI_TRY(field->system.engine->compute_variances(cx, solver,
                                                 &(vi_variance_query){.cavity[VI_DATA_ROWS] = values}));
  if (solver->has_broken_down)
    return vi_report_solver_breakdown(cx, &field->system);
  for (size_t i = 0; i < row_count; i++)
    values[i] = vi_get_marginal_variance(values[i], vi_get_row_weight(component->weights[VI_DATA_ROWS], i));
  *variances = (vi_weights){.all = 1, .each = values};
  return VI_OK;
}

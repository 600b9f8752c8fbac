/* Matrix-free products with the precision matrix, as a sum over the groups of rows:
 *
 *   A x = sum_g B_g' W_g B_g x. */
#include "engine/implicit/system.h"

#include "base/simd.h"

/* The target size of a block of right-hand sides. Blocking amortises the call overhead for short vectors; a
 * long vector occupies all threads by itself. */
static constexpr int TARGET_BLOCK_DOUBLES = 16384;

vi_status vi_create_system_solver(vi_context *cx, vi_pool *pool, const vi_implicit_system *system,
                                  vi_system_solver **solver) {
  size_t max_local_rows = 0;
  size_t max_global_rows = 1;
  size_t max_workspace_size = 0;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    max_local_rows = vi_max(max_local_rows, system->operators[group].rows);
    max_global_rows = vi_max(max_global_rows, system->local_ranges[group].all);
    max_workspace_size = vi_max(max_workspace_size, system->operators[group].workspace_size);
  }
  const size_t block_width = vi_min(vi_max(TARGET_BLOCK_DOUBLES / max_global_rows, 1), VI_MAX_BLOCK_WIDTH);
  VI_TRY(vi_require_memory(cx, 12 * (double)max_local_rows, "the engine"));
  const vi_system_solver initial = {
      .system = system,
      .pool = pool,
      .block_width = block_width,
      .row_workspace = vi_allocate_doubles(pool, max_local_rows * block_width),
      .operator_workspace = vi_allocate_doubles(pool, max_workspace_size * block_width),
      .pcg_workspace = vi_allocate_doubles(pool, 3 * vi_get_system_size(system) * block_width),
      .max_iterations = VI_MAX_PCG_ITERATIONS,
      .stage = "solving"};
  *solver = VI_NEW(pool, vi_system_solver, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  **solver = initial;
  return system->engine->prepare(cx, *solver);
}

vi_status vi_set_solver_weights(vi_context *cx, vi_system_solver *solver, const vi_weights *weights) {
  for (size_t group = 0; group < VI_ROW_GROUPS; group++)
    solver->weights[group] = solver->system->operators[group].ops ? weights[group] : (vi_weights){};
  solver->has_broken_down = false;
  return solver->system->engine->update(cx, solver);
}

vi_matrix vi_get_group_workspace(const vi_system_solver *solver, size_t group, size_t cols) {
  return vi_as_matrix(solver->row_workspace, solver->system->operators[group].rows, cols);
}

vi_status vi_apply_group(vi_context *cx, const vi_system_solver *solver, size_t group, vi_matrix x,
                         vi_matrix out) {
  const vi_operator *op = &solver->system->operators[group];
  const vi_matrix extra = solver->system->extra_columns;
  VI_TRY(op->ops->apply(cx, op, vi_view_rows(x, 0, op->cols), out, solver->operator_workspace));
  if (group == VI_DATA_ROWS && extra.cols > 0)
    vi_gemm(1, extra, vi_view_rows(x, op->cols, extra.cols), 1, out);
  return VI_OK;
}

vi_status vi_add_group_adjoint_product(vi_context *cx, const vi_system_solver *solver, size_t group,
                                       double factor, vi_matrix y, vi_matrix out) {
  const vi_operator *op = &solver->system->operators[group];
  const vi_matrix extra = solver->system->extra_columns;
  if (group == VI_DATA_ROWS && extra.cols > 0)
    vi_gemm(factor, vi_view_transpose(extra), y, 1, vi_view_rows(out, op->cols, extra.cols));
  return op->ops->add_adjoint_product(cx, op, factor, y, vi_view_rows(out, 0, op->cols),
                                      solver->operator_workspace);
}

vi_status vi_add_group_precision_product(vi_context *cx, const vi_system_solver *solver, size_t group,
                                         vi_matrix x, vi_matrix out) {
  const vi_weights weights = solver->weights[group];
  const vi_matrix product = vi_get_group_workspace(solver, group, x.cols);
  if (weights.all == 0)
    return VI_OK;
  VI_TRY(vi_apply_group(cx, solver, group, x, product));
  for (size_t j = 0; weights.each && j < product.cols; j++) {
    double *column = vi_get_column(product, j);
    VI_FOR_EACH(i, product.rows, column[i] *= weights.each[i]);
  }
  return vi_add_group_adjoint_product(cx, solver, group, weights.all, product, out);
}

vi_status vi_apply_system_precision(vi_context *cx, const vi_system_solver *solver, vi_matrix x,
                                    vi_matrix out) {
  VI_FOR_EACH(i, out.rows * out.cols, out.values[i] = 0);
  for (size_t group = 0; group < VI_ROW_GROUPS; group++)
    VI_TRY(vi_add_group_precision_product(cx, solver, group, x, out));
  return VI_OK;
}

double vi_compute_mean_weight(const vi_context *cx, const vi_system_solver *solver, size_t group) {
  const vi_weights weights = solver->weights[group];
  if (!weights.each)
    return weights.all;
  double sum = 0;
  VI_PARALLEL_SUM(i, solver->system->operators[group].rows, sum += weights.each[i], sum);
  vi_allreduce_sum(cx, &sum, 1);
  return weights.all * sum / (double)vi_max(solver->system->local_ranges[group].all, 1);
}

vi_status vi_report_solver_breakdown(vi_context *cx, const vi_implicit_system *system) {
  return VI_INPUT_ERROR(
      cx,
      "the %s engine cannot solve this problem: the data and the prior leave some direction undetermined, or "
      "nearly so; try another prior, a larger weight, or for a small problem --engine dense",
      system->engine->name);
}

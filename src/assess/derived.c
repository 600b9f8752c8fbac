#include "assess/derived.h"

#include <math.h>

static vi_status append_quantity(vi_context *cx, vi_quantity_list *list, const char *name, size_t sum_count,
                                 double (*transform)(double)) {
  const vi_quantity quantity = {.name = name,
                                .weights =
                                    vi_allocate_zero_matrix(list->pool, list->unknown_count, sum_count),
                                .transform = transform,
                                .fallback = NAN};
  vi_quantity *items = vi_reserve_capacity(list->pool, list->items, list->count + 1, sizeof *items);
  VI_TRY(vi_check_allocation(cx, list->pool));
  list->items = items;
  items[list->count++] = quantity;
  return VI_OK;
}

vi_status vi_add_sum(vi_context *cx, vi_quantity_list *list, const char *name, double **weights) {
  VI_TRY(append_quantity(cx, list, name, 1, nullptr));
  *weights = list->items[list->count - 1].weights.values;
  return VI_OK;
}

vi_status vi_add_ratio(vi_context *cx, vi_quantity_list *list, const char *name, double (*transform)(double),
                       double **numerator, double **denominator) {
  VI_TRY(append_quantity(cx, list, name, 2, transform));
  *numerator = vi_get_column(list->items[list->count - 1].weights, 0);
  *denominator = vi_get_column(list->items[list->count - 1].weights, 1);
  return VI_OK;
}

vi_status vi_summarise_quantity(vi_context *cx, vi_solution *solution, const vi_quantile_table *quantiles,
                                const vi_quantity *quantity, vi_summary *summary) {
  const vi_posterior_view view = vi_get_posterior(solution);
  *summary = vi_make_point_summary(quantity->name, NAN, false);
  VI_TRY(view.ops->summarise_quantity(cx, &view, quantiles, quantity, summary));
  if (isnan(summary->mean) && !isnan(quantity->fallback))
    *summary = vi_make_point_summary(quantity->name, vi_transform_ratio(quantity, quantity->fallback), false);
  if (isnan(summary->mean))
    vi_append_warning(solution->pool, &solution->fit.warnings,
                      "the data do not determine %s: it is a ratio of sums whose signs are uncertain",
                      quantity->name);
  return vi_check_allocation(cx, solution->pool);
}

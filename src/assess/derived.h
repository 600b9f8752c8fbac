/* Derived quantities: weighted sums of all unknowns, and increasing functions of a ratio of two such sums.
 * Their summaries use the joint posterior. */
#ifndef VI_ASSESS_DERIVED_H
#define VI_ASSESS_DERIVED_H

#include "driver/solution.h"

typedef struct {
  vi_pool *pool;
  size_t unknown_count; /* the number of elements of x plus the number of extra coefficients */
  vi_quantity *items;
  size_t count;
  struct vi_statistic *statistics; /* the quantities that are summarised from draws */
  size_t statistic_count;
} vi_quantity_list;

/* Each appends a quantity and returns its zero-initialised weights, which the caller fills. */
vi_status vi_add_sum(vi_context *cx, vi_quantity_list *list, const char *name, double **weights);
vi_status vi_add_ratio(vi_context *cx, vi_quantity_list *list, const char *name, double (*transform)(double),
                       double **numerator, double **denominator);

/* If the quantity is undetermined, `summary` holds NaN and the solution gains a warning. */
vi_status vi_summarise_quantity(vi_context *cx, vi_solution *solution, const vi_quantile_table *quantiles,
                                const vi_quantity *quantity, vi_summary *summary);

#endif

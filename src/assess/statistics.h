/* Derived quantities that are any function of the unknowns. Their summaries come from posterior draws. */
#ifndef VI_ASSESS_STATISTICS_H
#define VI_ASSESS_STATISTICS_H

#include "assess/derived.h"

typedef struct vi_statistic {
  const char *name;
  /* `unknowns` holds x and then z. */
  double (*evaluate)(const struct vi_statistic *statistic, const vi_grid *grid, const double *unknowns);
  size_t first, end; /* the range of unknowns that it reads, if it needs one */
  double constant;
  /* Without `evaluate`: a value for each draw of the posterior's sample, or else a finished summary. */
  const double *draws;
  vi_summary summary;
} vi_statistic;

typedef struct {
  vi_pool *pool;
  double level; /* of the intervals */
  vi_summary *items;
  size_t count;
} vi_summary_list;

vi_status vi_add_statistic(vi_context *cx, vi_quantity_list *list, vi_statistic statistic);

/* Appends `sd`, `mode` and `median`, which describe a non-negative x as a distribution over the grid. */
vi_status vi_add_shape_statistics(vi_context *cx, vi_quantity_list *list);

/* The sd of `position` under the density x, over the unknowns from `first` to `end` - 1. */
double vi_compute_spread(const vi_grid *grid, const double *position, const double *x, size_t first,
                         size_t end);

/* Fills a column of a new matrix with each draw of all unknowns. A point estimate within bounds is one draw.
 */
vi_status vi_draw_all_unknowns(vi_context *cx, vi_pool *pool, const vi_solution *solution, uint64_t seed,
                               vi_matrix *draws);

/* Each fills a value for each column of `draws`. */
void vi_evaluate_statistic(const vi_statistic *statistic, const vi_grid *grid, vi_matrix draws,
                           double *values);
void vi_evaluate_quantity(const vi_quantity *quantity, vi_matrix draws, double *values);

vi_status vi_append_summary(vi_context *cx, vi_summary_list *list, vi_summary summary);

/* Appends the summary of the finite values. It is NaN unless nearly all are finite. */
vi_status vi_append_draws_summary(vi_context *cx, vi_summary_list *list, const char *name,
                                  const double *values, size_t count);

/* Returns NaN values if the list has no such name. */
vi_summary vi_find_summary(const vi_summary_list *list, const char *name);

#endif

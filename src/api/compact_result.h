/* A compact result holds only the values that the writers print. It has no posterior: its `setup` and
 * `solution.model` are another result's, and the data set is solved again when more is requested. */
#ifndef VI_API_COMPACT_RESULT_H
#define VI_API_COMPACT_RESULT_H

#include "api/result.h"

typedef struct vi_result_source {
  vi_status (*solve)(vi_context *cx, const void *user, size_t set, vi_result **result);
  const void *user;
} vi_result_source;

/* Computes all the values that a compact result holds. */
vi_status vi_compute_result_values(vi_context *cx, vi_result *result);

/* Replaces `*result` by a compact one. `reference` is a full result of the same job whose values have been
 * computed; it must outlive the compact one, which shares the arrays that are equal. */
vi_status vi_compact_result(vi_context *cx, const vi_result *reference, const vi_result_source *source,
                            size_t set, vi_result **result);

/* The result of a data set that failed. vi_fill_failed_result completes it. */
vi_status vi_create_failed_result(vi_context *cx, const char *reason, vi_result **result);

/* Gives a failed result the unknowns and the names of `reference`, with NaN for every value. */
vi_status vi_fill_failed_result(vi_context *cx, const vi_result *reference, size_t data_count,
                                vi_result *result);

/* If `*result` is compact, replaces the pointer by a full result that `pool` owns. Fails for a failed set. */
vi_status vi_get_full_result(vi_context *cx, vi_pool *pool, vi_result **result);

#endif

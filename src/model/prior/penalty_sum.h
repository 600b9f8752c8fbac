/* A Gaussian prior with several penalties, each with its own inferred weight. */
#ifndef VI_MODEL_PRIOR_PENALTY_SUM_H
#define VI_MODEL_PRIOR_PENALTY_SUM_H

#include "model/prior.h"

typedef struct {
  vi_csr_matrix matrix; /* a user's; or without rows, for the differences below */
  size_t order;         /* 0 for the identity */
  size_t axis;          /* VI_MAX_AXES for all */
} vi_penalty_term;

/* `differences` gives the grid and the ends of the built-in terms. The result's L stacks all terms, each
 * scaled to rows of unit mean square. */
vi_status vi_create_penalty_sum(vi_context *cx, vi_pool *pool, vi_differences differences,
                                const vi_penalty_term *terms, size_t term_count, bool is_implicit,
                                vi_prior *prior);

#endif

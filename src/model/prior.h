/* Priors. Each has a matrix L, with its rank, null basis and log determinant. The engines apply a Gaussian
 * prior with one weight themselves; any other puts a factor on the rows of L. */
#ifndef VI_MODEL_PRIOR_H
#define VI_MODEL_PRIOR_H

#include "base/text.h"
#include "model/differences.h"
#include "model/factor/factor.h"
#include "operator/linear_operator.h"
#include <varinv/ranks.h>

typedef struct vi_prior vi_prior;

/* The prior interface: p(x) = exp(log normaliser) * product of the factor over the rows of L. */
typedef struct {
  const vi_factor_ops *factor;
  /* The Gaussian prior with the same variance has the precision coefficient * lambda^exponent. */
  double precision_coefficient, precision_exponent;
  /* For a density in the coordinates y with |y| = |L x|. */
  vi_status (*compute_log_normaliser)(vi_context *cx, const vi_prior *prior,
                                      const vi_hyperparameter_values *values, double *log_normaliser);
  /* A lower bound on the precision of a row, which tells a dense engine how many directions to keep. */
  double (*get_min_precision)(const vi_prior *prior, const vi_hyperparameter_values *values);

  /* For a prior with several weights. The first adds a copy of `weight` for each, whose coordinate in theta
   * is the log precision of its rows. Those rows end at the index that the last gives. */
  void (*add_weights)(const vi_prior *prior, vi_interval precision_limits, vi_hyperparameter weight,
                      vi_hyperparameter_list *list);
  double (*get_typical_precision)(const vi_prior *prior, const vi_hyperparameter_values *values);
  size_t (*get_row_end)(const vi_prior *prior, size_t weight);
} vi_prior_ops;

struct vi_prior {
  const char *name;
  vi_penalty penalty;
  vi_csr_matrix matrix;    /* L, where it was asked for */
  const vi_prior_ops *ops; /* nullptr for a Gaussian prior with one weight */
  const void *constants;   /* of its factor */
  bool fixed;              /* lambda is 1, and is not reported */
  /* For an implicit engine, whose penalty need have no factor. */
  vi_operator map;
  const vi_operator
      *terms; /* with several weights, the consecutive row blocks of `map`, as in vi_implicit_system */
  size_t term_count;
  const vi_differences *differences; /* of a built-in prior; or nullptr */
};

extern const vi_prior_ops vi_laplace_prior;

/* The registry of built-in priors. */
typedef struct {
  const char *name;
  int order; /* of the differences; negative without a penalty */
  const vi_prior_ops *ops;
} vi_named_prior;

/* nullptr past the last. */
const vi_named_prior *vi_get_named_prior(size_t index);

/* nullptr for any other text, such as a file's name. */
const vi_named_prior *vi_find_prior(const char *name);

#define VI_ADAPTIVE_PRIOR_NAMES "auto|adaptive|log-smooth"

static inline bool vi_is_built_in_prior(const char *name) {
  return vi_find_prior(name) != nullptr || vi_equals_ignoring_case(name, "matern") ||
         vi_find_choice(VI_ADAPTIVE_PRIOR_NAMES, name) >= 0;
}

static inline bool vi_has_several_weights(const vi_prior *prior) {
  return prior && prior->ops && prior->ops->add_weights;
}

typedef enum { VI_FACTOR_ONLY, VI_FACTOR_AND_MATRIX, VI_OPERATOR_ONLY } vi_prior_form;

/* `differences` gives the grid and the ends. */
vi_status vi_create_named_prior(vi_context *cx, vi_pool *pool, const vi_named_prior *entry,
                                vi_differences differences, vi_prior_form form, vi_prior *prior);
vi_status vi_create_matrix_prior(vi_context *cx, vi_pool *pool, const vi_operator *map, vi_prior *prior);

/* Replaces L by L diag(weights), which keeps the prior's name and factor. */
vi_status vi_apply_cell_weights(vi_context *cx, vi_pool *pool, const double *weights, bool is_implicit,
                                vi_prior *prior);

/* For an implicit engine. The extents count the rows and columns of all ranks. */
vi_status vi_create_implicit_prior(vi_context *cx, vi_pool *pool, const vi_operator *map, size_t row_count,
                                   vi_share unknowns, vi_prior *prior);

/* For an L that is too expensive to factor: it has full rank, but for the constants if those have no
 * penalty. */
vi_status vi_guess_null_space(vi_context *cx, vi_pool *pool, const vi_operator *map, size_t row_count,
                              vi_share unknowns, vi_penalty *penalty);

/* Estimates the operations that the null space and the banded factor of L take. */
double vi_estimate_penalty_factor_cost(const vi_csr_matrix *matrix);

#endif

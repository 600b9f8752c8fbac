/* The mode of p(y) = product over blocks and rows of t(B y), for fixed hyperparameters. */
#ifndef VI_INFER_MODE_ADMM_H
#define VI_INFER_MODE_ADMM_H

#include "model/factor/factor.h"

typedef enum {
  VI_QUADRATIC_BLOCK, /* its weights and targets are given */
  VI_MAJORISED_BLOCK, /* a factor with variational sites */
  VI_SMOOTH_BLOCK,    /* a log-concave factor with a gradient */
  VI_ABSOLUTE_BLOCK,  /* exp(-lambda |B y|) */
  VI_BOUND_BLOCK
} vi_mode_block_kind;

/* The solver sees the term sum of weights * (B y - targets)^2. The caller gives both their first values. */
typedef struct {
  vi_mode_block_kind kind;
  size_t row_count;
  double *weights, *targets;
  vi_factor factor;         /* of the residual data - B y */
  const double *data;       /* for that factor */
  const double *low, *high; /* of the bounds */
  double *split;            /* the proximal value of B y: exactly 0, or on a bound, where the mode is */
} vi_mode_block;

typedef struct vi_mode_problem vi_mode_problem;
struct vi_mode_problem {
  vi_mode_block blocks[VI_ROW_GROUPS];
  const vi_parameters *parameters;
  double tolerance; /* on the rms of the primal and dual residuals, in units of the first weights */
  size_t max_iterations;
  void *state;
  vi_status (*set_weights)(vi_context *cx, const vi_mode_problem *problem);
  /* Minimises the sum of the blocks' terms over y, which the state holds. */
  vi_status (*solve)(vi_context *cx, const vi_mode_problem *problem);
  vi_status (*apply)(vi_context *cx, const vi_mode_problem *problem, size_t block, double *values);
};

static inline bool vi_is_split_block(const vi_mode_block *block) { return block->kind >= VI_SMOOTH_BLOCK; }

/* Sets a majorised block's weights and targets from its residuals, which it may overwrite. */
void vi_majorise_block(const vi_parameters *parameters, const vi_mode_block *block, double *residual);

vi_status vi_find_posterior_mode(vi_context *cx, const vi_mode_problem *problem);

#endif

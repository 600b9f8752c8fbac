/* The members of the prior log-smooth, at their modes. */
#ifndef VI_INFER_ADAPTIVE_LOG_SMOOTH_H
#define VI_INFER_ADAPTIVE_LOG_SMOOTH_H

#include "infer/adaptive/gauss_newton.h"

typedef struct {
  vi_gauss_newton *solver;
  vi_positive_model *models, *best;
  double *weights; /* they sum to 1 */
  size_t count;
  double log_evidence;
} vi_model_average;

vi_status vi_fit_model_average(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_model_average *average);

#endif

/* A posterior whose components are approximations on one dense basis. */
#ifndef VI_INFER_SITE_POSTERIOR_H
#define VI_INFER_SITE_POSTERIOR_H

#include "infer/approximation.h"
#include "infer/fit.h"

typedef struct {
  vi_noise_component noise;
  double dof;
  double *mean;
  vi_matrix cavities; /* the mean and the variance, for each bound */
  vi_matrix root;
} vi_site_component;

/* Copies what a posterior needs from a solved state. Several threads may share the pool. */
vi_status vi_save_site_component(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                 vi_site_component *component);

/* Gives the fit the mixture of the components that have weight. */
vi_status vi_set_site_posterior(vi_context *cx, const vi_approximation *mode,
                                const vi_site_component *components, const double *weight, size_t count,
                                vi_fit *fit);

#endif

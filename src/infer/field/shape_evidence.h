/* The evidence of a sketch under a Matern prior, as a function of the prior's shape. The amplitude and a free
 * sigma are integrated out, with flat priors on their logarithms. */
#ifndef VI_INFER_FIELD_SHAPE_EVIDENCE_H
#define VI_INFER_FIELD_SHAPE_EVIDENCE_H

#include "infer/field/sketch.h"
#include "model/prior/matern.h"

typedef struct {
  const vi_grid *grid;
  const double *data;
  size_t size;
  double sigma;      /* NaN if it is free */
  vi_matrix adjoint; /* for nodes: the sketch's, over the weights */
  /* For a grid, whose cosine modes are in bins of similar frequency. A column for each bin holds its
   * eigenvalue on each axis, and the packed lower triangle of the Gram matrix of its images. */
  vi_matrix eigenvalues, grams;
} vi_shape_evidence;

/* `weights` are those of vi_create_matern_prior. */
vi_status vi_create_shape_evidence(vi_context *cx, vi_pool *pool, const vi_grid *grid, vi_field_sketch sketch,
                                   const double *weights, double sigma, vi_shape_evidence *evidence);

typedef struct {
  double log_evidence;   /* up to a constant that depends on the data and sigma alone */
  double amplitude, dof; /* at the mode */
} vi_amplitude_fit;

/* For data ~ N(0, sigma^2 (I + amplitude * covariance)). It reads the lower triangle. */
vi_status vi_fit_amplitude(vi_context *cx, vi_matrix covariance, const double *data, double sigma,
                           vi_amplitude_fit *fit);

/* The log evidence of that fit. */
vi_status vi_evaluate_shape_evidence(vi_context *cx, const vi_shape_evidence *evidence,
                                     const vi_matern_shape *shape, double *value);

#endif

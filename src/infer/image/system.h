/* The Gaussian part of the image solver. Its unknown is the spectrum of x, and its precision matrix is
 *
 *   A = H' W_data H + F' D' W_gradient D F + W_pixel,
 *
 * where F is a sharpening filter. If each W is a multiple of the identity, the FFT diagonalises A for a
 * convolution, and nearly so for tomography. That diagonal preconditions every other case. */
#ifndef VI_INFER_IMAGE_SYSTEM_H
#define VI_INFER_IMAGE_SYSTEM_H

#include "infer/image/problem.h"

typedef enum { VI_DATA_BLOCK, VI_GRADIENT_BLOCK, VI_PIXEL_BLOCK, VI_IMAGE_BLOCK_COUNT } vi_image_block;

typedef struct {
  const vi_image_problem *problem;
  double precision[VI_IMAGE_BLOCK_COUNT];           /* a typical W; 0 for an absent block */
  const float *row_precision[VI_IMAGE_BLOCK_COUNT]; /* W itself, unless it is uniform */
  const float *filter[VI_IMAGE_BLOCK_COUNT];        /* a multiplier that precedes the block; or nullptr */
  float *inverse_diagonal;                          /* a multiplier: the inverse of A at the typical W */
  double variance[VI_IMAGE_BLOCK_COUNT];            /* the mean variance of a row at that A */

  vi_map_workspace map_workspace;
  /* The workspace of vi_solve_image_system. */
  float *direction, *product, *rows, *gradient[VI_MAX_AXES];
  float *field; /* for a `map` */
} vi_image_system;

/* `is_iterative` allocates the workspace, which a problem with a `map` always gets. */
vi_status vi_create_image_system(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                 bool is_iterative, vi_image_system *system);

/* Sets `inverse_diagonal` and `variance`. `data_gain` multiplies H'H; nullptr stands for 1. */
void vi_update_image_diagonal(vi_image_system *system, const float *data_gain);

/* out = factor * multiplier * transfer * in, on spectra. */
typedef struct {
  const float *in;
  float *out;
  const float *transfer, *multiplier; /* nullptr stands for 1 */
  bool is_conjugated;                 /* applies to `transfer` */
  bool is_added;                      /* to `out` */
  float factor;
} vi_spectral_product;

void vi_multiply_spectrum(const vi_lattice *lattice, vi_spectral_product product);

/* The inner product of the fields that have these spectra. */
double vi_dot_spectra(const vi_lattice *lattice, const float *a, const float *b);

/* rows = H x, F x or x. If `is_added`, `rows` holds a spectrum on entry, whose field is added. */
vi_status vi_project_spectrum(vi_context *cx, const vi_image_system *system, vi_image_block block,
                              const float *spectrum, bool is_added, float *rows);

/* The adjoint, which overwrites `spectrum` unless `is_added`. It leaves the spectrum of `rows` in them,
 * except for the data rows of a `map`. */
vi_status vi_back_project_rows(vi_context *cx, const vi_image_system *system, vi_image_block block,
                               float *rows, bool is_added, float *spectrum);

/* Adds to `out` the product of `spectrum` with the terms of A from `first_block` on, times `factor`. */
vi_status vi_add_precision_product(vi_context *cx, const vi_image_system *system, vi_image_block first_block,
                                   float factor, const float *spectrum, float *out);

typedef struct {
  size_t max_iterations;
  double tolerance; /* on the squared relative residual, in the preconditioner's norm */
} vi_image_solve_limits;

/* solution += A^-1 residual, by preconditioned conjugate gradients. It overwrites `residual`. */
vi_status vi_solve_image_system(vi_context *cx, const vi_image_system *system, vi_image_solve_limits limits,
                                float *residual, float *solution);

#endif

/* One channel of an image problem on its lattice, in single precision and in units of order 1. */
#ifndef VI_INFER_IMAGE_PROBLEM_H
#define VI_INFER_IMAGE_PROBLEM_H

#include "infer/image/lattice.h"
#include "model/image_model.h"

/* The least noise variance, for data whose largest magnitude is 1, that single precision supports. */
constexpr double VI_MIN_IMAGE_VARIANCE = 1e-9;

/* A row with the weight w and the fitted value z has the variance `variance / w`; or, for counts,
 * `variance * (z + count_offset)`. Stationary noise adds the spectrum colour * exp(-colour_decay |k|^2). */
typedef struct {
  double variance, min_variance, count_offset;
  double colour, colour_decay;
  bool has_counts, has_outliers;
  bool is_fixed; /* the sweeps do not update `variance` */
} vi_image_noise;

typedef struct {
  vi_lattice lattice;
  vi_operator map; /* H, unless `transfer` is exact */
  double map_norm; /* H is divided by this */
  float *transfer; /* the spectrum of the psf; or nullptr */
  float *power;    /* a multiplier: the eigenvalues of H'H, which are approximate if there is a `map` */
  double mean_power;
  vi_filter psf;

  /* The rows of the data block. For a convolution they are a field. */
  size_t row_count, data_size; /* in the user's data, and with padding */
  float *data;                 /* interpolated in the rows without a positive weight */
  const float *observed;       /* the same, but with the outliers' own values */
  float *weight;               /* 0 for a row without a datum, and negated for an outlier */
  bool has_sigmas;
  size_t observed_count;
  double median; /* of the data */
  vi_units data_units, units;
  vi_image_noise noise;
  float *lower, *upper; /* fields, or nullptr without bounds */
} vi_image_problem;

/* Row-major arrays of one channel. All but `data`, in which NaN marks a missing row, may be nullptr. */
typedef struct {
  const double *data, *sigmas, *lower, *upper;
  double background;
} vi_image_arrays;

vi_status vi_create_image_problem(vi_context *cx, vi_pool *pool, const vi_image_model *model,
                                  vi_image_arrays arrays, vi_image_problem *problem);

/* The exterior that an extended boundary needs. `psf` may have no taps. */
vi_extents vi_choose_margin(vi_extents image, vi_filter psf);

/* Sets `transfer`, `power` and the numbers of rows, from the lattice and the psf. */
vi_status vi_create_transfer_function(vi_context *cx, vi_pool *pool, vi_image_problem *problem);

/* The part of a convolution that has the most detail, with an extended boundary. Any other problem is copied.
 */
vi_status vi_crop_detailed_patch(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                 vi_image_problem *patch);

/* Between the user's rows and those of the data block. */
void vi_embed_rows(const vi_image_problem *problem, const double *values, vi_units units, float exterior,
                   float *rows);
void vi_extract_rows(const vi_image_problem *problem, const float *rows, vi_units units, double *values);

/* Replaces the data of a convolution, in rows without a positive weight, by linear interpolation. */
void vi_interpolate_missing_rows(const vi_image_problem *problem);

/* Double-precision vectors for the products with a `map`. */
typedef struct {
  vi_matrix unknowns, rows;
  double *operator_workspace;
} vi_map_workspace;

vi_map_workspace vi_allocate_map_workspace(vi_pool *pool, const vi_image_problem *problem);

/* rows = H field, and field = H' rows, for a problem with a `map`. */
vi_status vi_apply_image_map(vi_context *cx, const vi_image_problem *problem,
                             const vi_map_workspace *workspace, const float *field, float *rows);
vi_status vi_apply_image_map_adjoint(vi_context *cx, const vi_image_problem *problem,
                                     const vi_map_workspace *workspace, const float *rows, float *field);

#endif

/* The values of all options. options.c holds the one table that describes them. */
#ifndef VI_API_OPTIONS_H
#define VI_API_OPTIONS_H

#include "base/settings.h"

typedef enum { VI_DECIMAL_AUTO, VI_DECIMAL_POINT, VI_DECIMAL_COMMA } vi_decimal_choice;
typedef enum { VI_DEVICE_AUTO, VI_DEVICE_CPU, VI_DEVICE_CUDA } vi_device_choice;
typedef enum { VI_NORMALISE_AUTO, VI_NORMALISE_TRUE, VI_NORMALISE_FALSE } vi_normalise_choice;

/* In the order of their differences. */
#define VI_PENALTY_NAMES "identity|diff1|diff2"

typedef struct {
  const char *items[VI_MAX_PENALTIES];
  size_t count;
} vi_text_list;

/* An option without a value is nullptr, NaN or VI_UNSET. */
typedef struct {
  const char *matrix, *kernel, *grid, *shape, *columns, *extra, *prior, *ends, *prior_mean, *correlation;
  const char *area, *functional, *size, *lower, *upper, *where, *by, *psf, *mask;
  const char *points, *spacing, *cell_weights;
  const char *model, *start, *fix, *shared, *bounds, *param_prior, *derive, *predict, *scale_model;
  const char *title, *x_label, *y_label, *t_label, *d_label;
  const char *irf, *t2, *grid2, *t_unit;
  double temperature, viscosity, refractive_index, wavelength, angle;
  vi_text_list penalties; /* an item is nullptr for a matrix from vi_add_penalty */
  int decimal, boundary, device;
  bool smooth_sets, each, nonneg, no_nonneg, check;
  double noise_level, outlier_share, threads;
  vi_settings settings;
  int normalise_psf;
  double channel_axis;
  bool no_error_bars, pixel_tables;
  bool needs_scores; /* not an option: the results are for a comparison */
} vi_options;

/* The boundary of the convolution operator, which an extended boundary starts from. */
static inline vi_boundary_choice vi_get_boundary(const vi_options *options) {
  const bool is_reflected = options->boundary == VI_UNSET || options->boundary == VI_BOUNDARY_EXTEND;
  return is_reflected ? VI_BOUNDARY_REFLECT : (vi_boundary_choice)options->boundary;
}

/* True for a value of --correlation that is not a file's name. */
bool vi_is_correlation_model(const char *text);

extern const vi_options vi_default_options;

/* Text is copied into the pool. `remodels` tells whether a factored problem is now out of date. */
vi_status vi_set_option(vi_context *cx, vi_pool *pool, vi_options *options, const char *name,
                        const char *value, bool *remodels);

#endif

/* The map from an axis's data values to pixels, with its range and its ticks. */
#ifndef VI_REPORT_DRAW_AXIS_SCALE_H
#define VI_REPORT_DRAW_AXIS_SCALE_H

#include "report/draw/figure.h"

typedef struct {
  double value;
  char label[24]; /* empty for a minor tick */
  int exponent;   /* a superscript after the label, unless 0 */
} vi_tick;

constexpr int VI_MAX_TICKS = 96;

typedef struct {
  const vi_axis *axis;
  double low, high;  /* the range, after the axis's transform */
  double start, end; /* the pixel coordinates of `low` and `high` */
  vi_tick ticks[VI_MAX_TICKS];
  size_t tick_count;
  int exponent; /* the tick labels are the values divided by 10^exponent */
} vi_axis_scale;

/* Returns a scale with an empty range. */
vi_axis_scale vi_create_axis_scale(const vi_axis *axis);

/* Extends the range to the finite values, or on a log axis to the positive ones. `values` may be nullptr. */
void vi_extend_range(vi_axis_scale *scale, const double *values, size_t count);

/* Uses the axis's explicit range if it has one. Otherwise pads each end by `margin` times the span. */
void vi_finalise_range(vi_axis_scale *scale, double margin);

/* About `target_count` ticks, or fewer, get a label. */
void vi_choose_ticks(vi_axis_scale *scale, double target_count);

/* Returns NaN for NaN. The result is clamped to 20 axis lengths from `start`, which keeps it finite. */
double vi_map_to_pixel(const vi_axis_scale *scale, double value);

#endif

/* Axis ranges and ticks: multiples of 1, 2 or 5 times a power of ten on a linear axis, and decades on a log
 * or asinh axis. */
#include "report/draw/axis_scale.h"

#include "base/text.h"
#include <math.h>

static constexpr double MAX_AXIS_LENGTHS = 20;

static double transform_value(const vi_axis *axis, double value) {
  if (axis->scale == VI_LOGARITHMIC)
    return value <= 0 ? -INFINITY : log10(value);
  return axis->scale == VI_ASINH ? asinh(value / 2) : value;
}

/* Returns 0 at the low end of the range and 1 at the high end. */
static double normalise_value(const vi_axis_scale *scale, double value) {
  return (transform_value(scale->axis, value) - scale->low) / (scale->high - scale->low);
}

vi_axis_scale vi_create_axis_scale(const vi_axis *axis) {
  return (vi_axis_scale){.axis = axis, .low = INFINITY, .high = -INFINITY};
}

void vi_extend_range(vi_axis_scale *scale, const double *values, size_t count) {
  const double domain_limit = scale->axis->scale == VI_LOGARITHMIC ? 0 : -INFINITY;
  double min_value = INFINITY, max_value = -INFINITY;
  for (size_t k = 0; values && k < count; k++)
    if (values[k] > domain_limit && values[k] < INFINITY) {
      min_value = values[k] < min_value ? values[k] : min_value;
      max_value = values[k] > max_value ? values[k] : max_value;
    }
  if (min_value <= max_value) {
    scale->low = fmin(scale->low, transform_value(scale->axis, min_value));
    scale->high = fmax(scale->high, transform_value(scale->axis, max_value));
  }
}

void vi_finalise_range(vi_axis_scale *scale, double margin) {
  const vi_axis *axis = scale->axis;
  const double explicit_low = transform_value(axis, axis->low);
  const double explicit_high = transform_value(axis, axis->high);
  if (explicit_low != explicit_high && isfinite(explicit_high - explicit_low)) {
    scale->low = explicit_low;
    scale->high = explicit_high;
    margin = 0;
  } else if (!(scale->low <= scale->high)) { /* No layer has a finite value. */
    scale->low = 0;
    scale->high = 1;
  }
  const double magnitude = fmax(fabs(scale->low), fabs(scale->high));
  const double span = fabs(scale->high - scale->low);
  double padding = margin > 0 ? margin * span : 0;
  if (!(span > 1e-12 * magnitude)) /* The range is a single value, to rounding. */
    padding = magnitude > 0 ? 0.1 * magnitude : 1;
  scale->low -= padding;
  scale->high += padding;
}

double vi_map_to_pixel(const vi_axis_scale *scale, double value) {
  double fraction = normalise_value(scale, value);
  if (fabs(fraction) > MAX_AXIS_LENGTHS)
    fraction = copysign(MAX_AXIS_LENGTHS, fraction);
  return scale->start + fraction * (scale->end - scale->start);
}

/* Returns nullptr if `value` is out of range, or if the list of ticks is full. */
static vi_tick *add_tick(vi_axis_scale *scale, double value) {
  const double fraction = normalise_value(scale, value);
  if (!(fraction > -1e-9 && fraction < 1 + 1e-9) || scale->tick_count == VI_MAX_TICKS)
    return nullptr;
  vi_tick *tick = &scale->ticks[scale->tick_count++];
  *tick = (vi_tick){.value = value};
  return tick;
}

static void label_tick(vi_tick *tick, double number, int decimals) {
  if (tick)
    vi_append_formatted(tick->label, sizeof tick->label, "%s%.*f", number < 0 ? "\u2212" : "",
                        decimals < 0 ? 0 : decimals, fabs(number));
}

/* Labels a tick in the given decade, in fixed-point notation or as 10^decade. */
static void label_decade(vi_tick *tick, int decade, bool fixed_point) {
  if (!tick)
    return;
  if (fixed_point || decade == 0) {
    label_tick(tick, tick->value, -decade);
  } else {
    label_tick(tick, copysign(10, tick->value), 0);
    tick->exponent = decade;
  }
}

/* Rounds `step` to 1, 2 or 5 times a power of ten. */
static double round_tick_step(double step) {
  const double power_of_ten = pow(10, floor(log10(step)));
  const double mantissa = step / power_of_ten;
  if (mantissa > 6)
    return 10 * power_of_ten;
  if (mantissa > 2.6)
    return 5 * power_of_ten;
  return mantissa > 1.2 ? 2 * power_of_ten : power_of_ten;
}

static void add_linear_ticks(vi_axis_scale *scale, double low, double high, double target_count) {
  const double magnitude = fmax(fabs(low), fabs(high));
  const double min_step = scale->axis->integer_ticks ? 1 : 0;
  const double step = round_tick_step(fmax((high - low) / target_count, min_step));
  scale->exponent = magnitude >= 1e5 || magnitude < 2e-3 ? (int)floor(log10(magnitude)) : 0;
  const int decimals = scale->exponent - (int)floor(log10(step) + 1e-9);
  for (int k = 0; k < VI_MAX_TICKS; k++) {
    const double value = (ceil(low / step - 1e-9) + k) * step + 0.0; /* Adding 0.0 turns -0 into +0. */
    label_tick(add_tick(scale, value), value / pow(10, scale->exponent), decimals);
  }
}

/* A log axis of few decades also labels the multiples 2 and 5, or with less space 3, in each decade. */
static bool is_labelled_multiple(int multiple, double decades, double target_count) {
  if (3 * decades <= target_count)
    return multiple == 2 || multiple == 5;
  return 2 * decades <= target_count + 1 && multiple == 3;
}

static void add_log_ticks(vi_axis_scale *scale, double target_count) {
  const double decades = scale->high - scale->low;
  const bool fixed_point = scale->low > -3.3 && scale->high < 4.3;
  const bool has_two_powers = floor(scale->high) - ceil(scale->low) >= 1;
  if (decades < 0.8 || (decades < 1.5 && !fixed_point && !has_two_powers)) {
    add_linear_ticks(scale, pow(10, scale->low), pow(10, scale->high), fmin(target_count, 4) - decades);
    return;
  }
  const int stride = (int)ceil(decades / (target_count + 1));
  const int max_multiple = decades < 1.2 * target_count ? 9 : 1;
  for (int decade = (int)floor(scale->low); decade <= (int)ceil(scale->high); decade++) {
    const bool is_major = decade % stride == 0;
    if (stride >= 4 && !is_major)
      continue;
    for (int multiple = 1; multiple <= max_multiple; multiple++) {
      vi_tick *tick = add_tick(scale, multiple * pow(10, decade));
      if (multiple == 1 ? is_major : fixed_point && is_labelled_multiple(multiple, decades, target_count))
        label_decade(tick, decade, fixed_point);
    }
  }
}

static void add_asinh_ticks(vi_axis_scale *scale, double target_count) {
  const double max_decade = log10(2 * sinh(fmax(-scale->low, scale->high)));
  const int stride = (int)fmax(ceil((scale->high - scale->low) / M_LN10 / (target_count + 1.5)), 1);
  label_tick(add_tick(scale, 0), 0, 0);
  for (int sign = -1; sign <= 1; sign += 2) {
    if (stride == 1 && max_decade < 3)
      label_tick(add_tick(scale, 3 * sign), 3 * sign, 0);
    if (max_decade < 2)
      label_tick(add_tick(scale, 30 * sign), 30 * sign, 0);
    for (int decade = stride; decade <= max_decade; decade += stride)
      label_decade(add_tick(scale, sign * pow(10, decade)), decade, max_decade < 4);
  }
}

void vi_choose_ticks(vi_axis_scale *scale, double target_count) {
  scale->tick_count = 0;
  if (scale->axis->no_ticks || scale->axis->categories)
    return;
  if (scale->axis->scale == VI_LINEAR)
    add_linear_ticks(scale, fmin(scale->low, scale->high), fmax(scale->low, scale->high), target_count);
  else if (scale->axis->scale == VI_LOGARITHMIC)
    add_log_ticks(scale, target_count);
  else
    add_asinh_ticks(scale, target_count);
}

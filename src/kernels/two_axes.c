/* Two-dimensional NMR. Each kernel is a product k1(t, x) exp(-t2 / x2), so H is a Kronecker product. A
 * kernel's rows and default grid here are those of its first axis. */
#include "kernels/kernel.h"

#include <math.h>

static constexpr size_t DEFAULT_AXIS_SIZE = 64;

/* The term of 1 - c exp(-t / x) that c multiplies. */
static void fill_inversion_row(const vi_kernel_spec *, double t, const vi_grid *grid, double *row) {
  vi_fill_exponentials(t, false, grid, row);
  vi_scale_matrix(vi_as_column(row, grid->size), -1);
}

static void fill_decay_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  vi_decay_kernel.fill_row(spec, t, grid, row);
}

static void fill_rate_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  vi_laplace_kernel.fill_row(spec, t, grid, row);
}

/* From the smallest positive t to twice the largest. On a wider grid a peak could fit the errors of a single
 * row. */
static vi_status choose_axis_grid(vi_context *cx, const vi_kernel *kernel, const vi_kernel_spec *spec,
                                  vi_data_coordinates points, double *first, double *last, size_t *size) {
  VI_TRY(kernel->choose_default_grid(cx, spec, points, first, last, size));
  *first *= 2;
  *last /= 2;
  *size = DEFAULT_AXIS_SIZE;
  return VI_OK;
}

static vi_status choose_time_grid(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                  double *first, double *last, size_t *size) {
  return choose_axis_grid(cx, &vi_decay_kernel, spec, points, first, last, size);
}

static vi_status choose_rate_grid(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                  double *first, double *last, size_t *size) {
  return choose_axis_grid(cx, &vi_laplace_kernel, spec, points, first, last, size);
}

static vi_status correct_recovery_phase(vi_context *cx, vi_complex_data *data) {
  return vi_recovery_kernel.prepare_complex_data(cx, data);
}

#define COMMON_FIELDS                                                                                        \
  .has_two_axes = true, .has_log_grid = true, .requires_nonnegative_x = true,                                \
  .requires_nonnegative_t = true,                                                                            \
  .column_names = {                                                                                          \
      .t = "t|t1|time|tau|delay|b", .d = "real|re|signal|amplitude|intensity", .imag = "imag|im|imaginary"}

#define COMMON_UNITS "area={d},peak_area={d},log_mean={x},peak_position={x}"

const vi_kernel vi_t1t2_kernel = {
    .name = "t1t2",
    COMMON_FIELDS,
    .equation = "d(t, t₂) = ∬ f(T₁, T₂) [1 − c exp(−t/T₁)] exp(−t₂/T₂) d ln T₁ d ln T₂",
    .units = "x={t}," COMMON_UNITS,
    .labels = {.x = "T₁", .solution = "amplitude", .t = "recovery delay", .d = "signal"},
    .has_inversion_factor = true,
    .fill_row = fill_inversion_row,
    .choose_default_grid = choose_time_grid,
    .prepare_complex_data = correct_recovery_phase};

const vi_kernel vi_t2t2_kernel = {
    .name = "t2t2",
    COMMON_FIELDS,
    .equation = "d(t, t₂) = ∬ f(x, x₂) exp(−t/x) exp(−t₂/x₂) d ln x d ln x₂",
    .units = "x={t}," COMMON_UNITS,
    .labels = {.x = "first T₂", .solution = "amplitude", .t = "first time", .d = "signal"},
    .fill_row = fill_decay_row,
    .choose_default_grid = choose_time_grid,
    .prepare_complex_data = vi_correct_decay_phase};

const vi_kernel vi_dt2_kernel = {
    .name = "dt2",
    COMMON_FIELDS,
    .equation = "d(b, t₂) = ∬ f(D, T₂) exp(−b D) exp(−t₂/T₂) d ln D d ln T₂",
    .units = "x=1/{t}," COMMON_UNITS,
    .labels = {.x = "diffusion coefficient", .solution = "amplitude", .t = "b", .d = "signal"},
    .fill_row = fill_rate_row,
    .choose_default_grid = choose_rate_grid,
    .prepare_complex_data = vi_correct_decay_phase};

/* The distribution of relaxation times g of an impedance spectrum, by the trapezoid rule:
 *
 *   Z(f) = R + 2 pi i f L + S / (2 pi i f) + integral of g(x) / (1 + 2 pi i f x) dx.
 *
 * The series resistance R, the inductance L and the optional elastance S = 1 / C are extra columns. */
#include "kernels/kernel.h"

#include "base/policy.h"
#include <math.h>

static void fill_real_row(const vi_kernel_spec *, double frequency, const vi_grid *grid, double *row) {
  for (size_t j = 0; j < grid->size; j++)
    row[j] = grid->width[j] / (1 + vi_square(2 * M_PI * frequency * grid->position[j]));
}

static void fill_imaginary_row(const vi_kernel_spec *spec, double frequency, const vi_grid *grid,
                               double *row) {
  fill_real_row(spec, frequency, grid, row);
  for (size_t j = 0; j < grid->size; j++)
    row[j] *= -2 * M_PI * frequency * grid->position[j];
}

static double evaluate_inductance_column(const vi_kernel_spec *, double frequency, bool imaginary) {
  return imaginary ? 2 * M_PI * frequency : 0;
}

static double evaluate_elastance_column(const vi_kernel_spec *, double frequency, bool imaginary) {
  return imaginary ? -1 / (2 * M_PI * frequency) : 0;
}

/* Relaxation times below 1 / (2 pi f_max) are collinear with R, so the grid starts there. It ends a decade
 * beyond 1 / (2 pi f_min), to cover arcs that the measurement did not complete. It has ten points to a
 * decade. */
static vi_status choose_default_grid(vi_context *cx, const vi_kernel_spec *, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  if (points.min <= 0)
    return VI_INPUT_ERROR(cx, "the frequencies must be positive, but one is %g", points.min);
  *first = 1 / (2 * M_PI * points.max);
  *last = 10 / (2 * M_PI * points.min);
  *size = (size_t)fmin(fmax(10 * log10(*last / *first), 40), 150);
  return VI_OK;
}

/* The integral of g is the polarisation resistance. */
static vi_status add_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                vi_quantity_list *list) {
  VI_TRY(vi_add_area(cx, spec, grid, list));
  list->items[list->count - 1].name = "r_pol";
  return VI_OK;
}

/* Sets the default sigmas to |Z|, because impedance analysers have a roughly constant relative error. A point
 * with one part missing is missing as a whole. */
static vi_status prepare_impedances(vi_context *cx, vi_complex_data *data) {
  double positive_excess = 0;
  for (size_t i = 0; i < data->count; i++) {
    const double modulus = hypot(data->real[i], data->imag[i]);
    if (modulus == 0)
      return VI_INPUT_ERROR(cx, "an impedance is exactly zero, at %g Hz; leave it out with --where",
                            data->t[i]);
    data->default_sigmas[i] = modulus;
    positive_excess += (data->imag[i] > 0) - (data->imag[i] < 0);
    if (isnan(modulus)) {
      data->real[i] = NAN;
      data->imag[i] = NAN;
    }
  }
  data->has_default_sigmas = true;
  if (positive_excess > VI_DRT_MAX_POSITIVE_EXCESS * (double)data->count)
    return VI_INPUT_ERROR(
        cx, "the imaginary part is mostly positive, so the column probably holds minus Im; negate it, "
            "as in --columns t=1,d=2,imag=-c3");
  return VI_OK;
}

const vi_kernel vi_drt_kernel = {
    .name = "drt",
    .equation = "Z(f) = R + 2πi f L + ∫ g(x) / (1 + 2πi f x) d ln x",
    .column_names = {.t = "freq|frequency|f",
                     .d = "Z'|Zreal|Zre|Re(Z)|ReZ|Zr|Z1|real|re",
                     .imag = "Z''|Z\"|Zimag|Zimg|Zim|Im(Z)|ImZ|Zi|Z2|imag|im",
                     .block = "ZCURVE"},
    .units = "x=s,r_pol={d},r_inf={d},area={d},peak_area={d},inductance={d}·s,mean=s,mode=s,median=s,sd=s,"
             "peak_position=s,peak_frequency=Hz,peak_capacitance=s/{d}",
    .default_columns = "t,d,imag",
    .default_ends = "zero",
    .labels = {.x = "relaxation time (s)",
               .solution = "distribution of relaxation times",
               .t = "frequency (Hz)",
               .d = "Z",
               .impedance = true},
    .fill_row = fill_real_row,
    .fill_imaginary_row = fill_imaginary_row,
    .choose_default_grid = choose_default_grid,
    .tail_point_count = 12,
    .may_have_negative_peaks = true,
    .add_quantities = add_quantities,
    .prepare_complex_data = prepare_impedances,
    .has_log_grid = true,
    .requires_nonnegative_x = true,
    .requires_nonnegative_t = true,
    .edge_sensitive_quantities = "r_pol, r_inf and the outer peaks",
    .extra_columns = {{.name = "r_inf", .evaluate = vi_evaluate_constant_column, .is_nonnegative = true},
                      {.name = "inductance", .evaluate = evaluate_inductance_column, .is_nonnegative = true},
                      {.name = "elastance",
                       .evaluate = evaluate_elastance_column,
                       .is_nonnegative = true,
                       .keyword = "capacitance"}}};

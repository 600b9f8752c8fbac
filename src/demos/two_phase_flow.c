#include "demos/two_phase_flow.h"

#include "base/banded_cholesky.h"
#include "base/simd.h"
#include <math.h>

enum { LEFT_FACE, RIGHT_FACE, BOTTOM_FACE, TOP_FACE, FACE_COUNT };

/* Column c of a transmissibility matrix holds those of cell c's left face and of its bottom face. One further
 * column of cells holds the outlet's. */
enum { X_DIRECTION, Y_DIRECTION, DIRECTION_COUNT };

static constexpr double CFL_NUMBER = 0.98;

static size_t count_cells(const vi_two_phase_flow *flow) { return flow->cols * flow->rows; }

VI_INLINE double compute_mobility(double saturation, double inverse_viscosity_ratio) {
  return saturation * saturation + (1 - saturation) * (1 - saturation) * inverse_viscosity_ratio;
}

vi_status vi_create_two_phase_flow(vi_context *cx, vi_pool *pool, size_t cols, size_t rows,
                                   double viscosity_ratio, const double *permeability,
                                   vi_two_phase_flow *flow) {
  const size_t cell_count = cols * rows;
  *flow = (vi_two_phase_flow){.cols = cols,
                              .rows = rows,
                              .viscosity_ratio = viscosity_ratio,
                              .permeability = permeability,
                              .saturation = VI_NEW(pool, double, cell_count),
                              .outflow = vi_allocate_doubles(pool, cell_count),
                              .outlet_flux = vi_allocate_doubles(pool, rows),
                              .fractional_flow = VI_NEW(pool, double, cell_count + 2 * rows)};
  for (size_t face = 0; face < FACE_COUNT; face++)
    flow->inflow[face] = VI_NEW(pool, double, cell_count);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(vi_as_column(flow->fractional_flow, rows),
                 1); /* The left ghost column injects pure water. */
  flow->fractional_flow += rows;
  return VI_OK;
}

/* A face's transmissibility is that of the two adjacent half cells in series. `resistance` is workspace. */
static void compute_transmissibilities(const vi_two_phase_flow *flow, double *resistance,
                                       vi_matrix transmissibility) {
  const size_t cell_count = count_cells(flow), rows = flow->rows;
  const double aspect_ratio = (double)flow->cols / (double)rows;
  for (size_t c = 0; c < cell_count; c++)
    resistance[c] =
        0.5 / (flow->permeability[c] * compute_mobility(flow->saturation[c], 1 / flow->viscosity_ratio));
  for (size_t c = 0; c < transmissibility.cols; c++) {
    const double left_resistance = c >= rows ? resistance[c - rows] : 0;
    const double right_resistance = c < cell_count ? resistance[c] : 0;
    const bool has_cell_below = c < cell_count && c % rows > 0;
    VI_AT(transmissibility, X_DIRECTION, c) = aspect_ratio / (right_resistance + left_resistance);
    VI_AT(transmissibility, Y_DIRECTION, c) =
        has_cell_below ? 1 / (aspect_ratio * (resistance[c] + resistance[c - 1])) : 0;
  }
}

/* The boundary conditions are p = 1 at the inlet and p = 0 at the outlet. */
static void assemble_pressure_system(size_t rows, vi_matrix transmissibility, vi_matrix band, double *rhs) {
  for (size_t c = 0; c < band.cols; c++) {
    const double left = VI_AT(transmissibility, X_DIRECTION, c);
    const double right = VI_AT(transmissibility, X_DIRECTION, c + rows);
    const double bottom = VI_AT(transmissibility, Y_DIRECTION, c);
    const double top = VI_AT(transmissibility, Y_DIRECTION, c + 1);
    VI_AT(band, 0, c) = left + bottom + right + top;
    VI_AT(band, 1, c) -= top;
    if (c + rows < band.cols)
      VI_AT(band, rows, c) -= right;
    rhs[c] = c < rows ? left : 0;
  }
}

/* The two cells of a face compute its flux from the same operands, so mass is conserved to rounding. */
static void compute_fluxes(vi_two_phase_flow *flow, vi_matrix transmissibility, const double *pressure) {
  const size_t cell_count = count_cells(flow), rows = flow->rows;
  double injection_per_cell = 0;
  for (size_t c = 0; c < rows; c++)
    injection_per_cell += VI_AT(transmissibility, X_DIRECTION, c) * (1 - pressure[c]) / (double)cell_count;
  for (size_t c = 0; c < cell_count; c++) {
    const bool is_at_outlet = c + rows >= cell_count;
    const double left = c >= rows ? pressure[c - rows] : 1;
    const double right = is_at_outlet ? 0 : pressure[c + rows];
    const double below = pressure[c > 0 ? c - 1 : c];
    const double above = pressure[c + 1 < cell_count ? c + 1 : c];
    const double influx[FACE_COUNT] = {
        [LEFT_FACE] = VI_AT(transmissibility, X_DIRECTION, c) * (left - pressure[c]),
        [RIGHT_FACE] = VI_AT(transmissibility, X_DIRECTION, c + rows) * (right - pressure[c]),
        [BOTTOM_FACE] = VI_AT(transmissibility, Y_DIRECTION, c) * (below - pressure[c]),
        [TOP_FACE] = VI_AT(transmissibility, Y_DIRECTION, c + 1) * (above - pressure[c])};
    flow->outflow[c] = 0;
    for (size_t face = 0; face < FACE_COUNT; face++) {
      flow->inflow[face][c] = (influx[face] > 0 ? influx[face] : 0) / injection_per_cell;
      flow->outflow[c] -= (influx[face] < 0 ? influx[face] : 0) / injection_per_cell;
    }
    if (is_at_outlet)
      flow->outlet_flux[c + rows - cell_count] =
          -influx[RIGHT_FACE] / (injection_per_cell * (double)cell_count);
  }
}

/* Returns the largest df/dS, on a grid of 200 saturations. */
static double compute_max_wave_speed(double viscosity_ratio) {
  double max_speed = 0;
  for (int k = 1; k < 200; k++) {
    const double saturation = k / 200.0;
    const double mobility = compute_mobility(saturation, 1 / viscosity_ratio);
    max_speed = fmax(max_speed, 2 * saturation * (1 - saturation) / (viscosity_ratio * vi_square(mobility)));
  }
  return max_speed;
}

vi_status vi_solve_pressure(vi_context *cx, vi_two_phase_flow *flow) {
  VI_SCRATCH(scratch);
  const size_t cell_count = count_cells(flow);
  const vi_matrix transmissibility = vi_allocate_matrix(&scratch, DIRECTION_COUNT, cell_count + flow->rows);
  const vi_matrix band = vi_create_banded_matrix(&scratch, cell_count, flow->rows);
  const vi_matrix pressure = vi_allocate_matrix(&scratch, cell_count, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  compute_transmissibilities(flow, pressure.values, transmissibility);
  assemble_pressure_system(flow->rows, transmissibility, band, pressure.values);
  VI_TRY(vi_solve_banded(cx, band, pressure));
  compute_fluxes(flow, transmissibility, pressure.values);
  const double max_outflow = vi_compute_max_abs(vi_as_column(flow->outflow, cell_count));
  flow->max_time_step = CFL_NUMBER / (max_outflow * compute_max_wave_speed(flow->viscosity_ratio));
  if (!(flow->max_time_step > 0))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the fluxes of the two-phase flow are not finite");
  return VI_OK;
}

VI_VECTORISED static void take_upwind_step(vi_two_phase_flow *flow, double time_step) {
  const size_t cell_count = count_cells(flow), rows = flow->rows;
  const double *const *inflow = (const double *const *)flow->inflow;
  const double *outflow = flow->outflow;
  const double inverse_viscosity_ratio = 1 / flow->viscosity_ratio;
  double *saturation = flow->saturation;
  double *f = flow->fractional_flow;
  const double *f_left = f - rows, *f_right = f + rows, *f_below = f - 1;
  flow->produced_water += time_step * vi_dot(flow->outlet_flux, f + cell_count - rows, rows);
#pragma omp simd
  for (size_t c = 0; c < cell_count; c++)
    saturation[c] += time_step * (inflow[LEFT_FACE][c] * f_left[c] + inflow[RIGHT_FACE][c] * f_right[c] +
                                  inflow[BOTTOM_FACE][c] * f_below[c] + inflow[TOP_FACE][c] * f[c + 1] -
                                  outflow[c] * f[c]);
#pragma omp simd
  for (size_t c = 0; c < cell_count; c++) {
    const double s = saturation[c];
    /* The cutoff avoids subnormal numbers, which are slow. */
    f[c] = s > 1e-50 ? s * s / compute_mobility(s, inverse_viscosity_ratio) : 0;
  }
}

/* Full steps and then the remainder, not equal steps: the result is then continuous in the permeability. */
void vi_advance_saturation(vi_two_phase_flow *flow, double duration) {
  const double full_step_count = floor(duration / flow->max_time_step);
  for (size_t k = 0; k < (size_t)full_step_count; k++)
    take_upwind_step(flow, flow->max_time_step);
  take_upwind_step(flow, duration - full_step_count * flow->max_time_step);
}

double vi_compute_water_cut(const vi_two_phase_flow *flow, size_t first, size_t count) {
  const double *last_column = flow->fractional_flow + count_cells(flow) - flow->rows;
  double total_flux = 0;
  for (size_t k = first; k < first + count; k++)
    total_flux += flow->outlet_flux[k];
  return vi_dot(flow->outlet_flux + first, last_column + first, count) / total_flux;
}

/* Incompressible two-phase flow on the unit square, without gravity or capillarity: water enters at the left
 * edge and displaces oil towards the right. With the water saturation S, the total mobility m = S^2 + (1 -
 * S)^2 / viscosity_ratio and the fractional flow f = S^2 / m,
 *
 *   div(m k grad p) = 0   and   dS/dt + v . grad f = 0.
 *
 * The method is IMPES (implicit pressure, explicit saturation) on finite volumes. Time is in pore volumes
 * injected. Cells are in column-major order, from the bottom left. */
#ifndef VI_DEMOS_TWO_PHASE_FLOW_H
#define VI_DEMOS_TWO_PHASE_FLOW_H

#include "base/matrix.h"

typedef struct {
  size_t cols, rows;
  double viscosity_ratio; /* of oil to water */
  const double *permeability;
  double *saturation;
  double produced_water; /* the cumulative water production, in pore volumes */

  double *inflow[4], *outflow; /* each cell's fluxes through its four faces, over its pore volume */
  double *outlet_flux;         /* through each face of the right edge, as a fraction of the injection */
  double *fractional_flow;     /* has a ghost column on each side */
  double max_time_step;        /* from the CFL condition */
} vi_two_phase_flow;

/* The initial saturation is zero. */
vi_status vi_create_two_phase_flow(vi_context *cx, vi_pool *pool, size_t cols, size_t rows,
                                   double viscosity_ratio, const double *permeability,
                                   vi_two_phase_flow *flow);

/* Solves for the pressure and the fluxes at the current saturation, by the two-point flux approximation. */
vi_status vi_solve_pressure(vi_context *cx, vi_two_phase_flow *flow);

/* Advances the saturation by `duration` with those fluxes, in explicit upwind steps. */
void vi_advance_saturation(vi_two_phase_flow *flow, double duration);

/* Returns the water fraction of the outflow through `count` cells of the right edge, from row `first` on. */
double vi_compute_water_cut(const vi_two_phase_flow *flow, size_t first, size_t count);

#endif

/* The posterior of D = (K0 + c K1) F K2' + N(0, sigma^2), for a density F >= 0 on two axes. F is a sum of
 * bivariate Gaussian peaks, and the posterior averages over their number. */
#ifndef VI_INFER_SURFACE_SURFACE_H
#define VI_INFER_SURFACE_SURFACE_H

#include "model/grid.h"
#include <stdint.h>

constexpr size_t VI_MAX_SURFACE_PEAKS = 10;

/* The parameters of one peak. Its centre and widths are in mean cell widths, and the second coordinate of its
 * centre line grows by VI_SURFACE_SHEAR for each cell of the first. */
enum {
  VI_SURFACE_LOG_AREA,
  VI_SURFACE_CENTRE1,
  VI_SURFACE_CENTRE2,
  VI_SURFACE_LOG_WIDTH1,
  VI_SURFACE_LOG_WIDTH2,
  VI_SURFACE_SHEAR,
  VI_SURFACE_PEAK_SIZE
};
constexpr size_t VI_MAX_SURFACE_PARAMETERS = 1 + VI_MAX_SURFACE_PEAKS * VI_SURFACE_PEAK_SIZE;

/* The matrices are compressed to the numerical ranks of the two kernels, and are column-major. */
typedef struct {
  const vi_grid *axes; /* two */
  vi_matrix first[2];  /* K0 and K1; K1 is zero if the model has no c */
  vi_matrix second;    /* the transpose of K2 */
  vi_matrix target;    /* D, in units of sigma */
  double c_mean, c_sd; /* of the normal prior on c */
  size_t draw_count;
  uint64_t seed;
} vi_surface_problem;

typedef struct {
  vi_matrix draws;  /* of F in units of sigma, a row each, with the second index fastest */
  double *c;        /* of each draw */
  vi_matrix fitted; /* the compressed fitted values of each draw, a column each */
  double dof, peak_count, log_evidence;
  double
      misfit_factor; /* by which the variances were inflated, because no number of peaks fits to the noise */
} vi_surface_posterior;

/* The result does not depend on the number of threads. */
vi_status vi_sample_surface(vi_context *cx, vi_pool *pool, const vi_surface_problem *problem,
                            vi_surface_posterior *posterior);

#endif

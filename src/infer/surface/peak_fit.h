/* Penalised least squares for a given number of bivariate Gaussian peaks. */
#ifndef VI_INFER_SURFACE_PEAK_FIT_H
#define VI_INFER_SURFACE_PEAK_FIT_H

#include "infer/surface/surface.h"

/* theta holds c, and then the parameters of each peak. They have independent normal priors. */
typedef struct {
  size_t size;
  double theta[VI_MAX_SURFACE_PARAMETERS], mean[VI_MAX_SURFACE_PARAMETERS], sd[VI_MAX_SURFACE_PARAMETERS];
  double misfit, penalty;
  double log_volume; /* of the posterior relative to the prior, by Laplace's approximation */
} vi_peak_fit;

/* The workspace of one thread. */
typedef struct {
  const vi_surface_problem *problem;
  vi_matrix target;   /* which a caller may perturb */
  vi_matrix fitted;   /* at the last theta that was evaluated */
  double noise_scale; /* the sd of the noise in `target` */
  double *cell[2];    /* each node's coordinate, in mean cell widths */
  double cell_area;
  vi_matrix kernel, images, moments, combination, total, jacobian, hessian, factor;
} vi_peak_solver;

vi_status vi_create_peak_solver(vi_context *cx, vi_pool *pool, const vi_surface_problem *problem,
                                vi_peak_solver *solver);

/* Levenberg-Marquardt iterations from fit->theta, until the cost falls by less than `tolerance`. They set the
 * fit's other members and solver->fitted. */
void vi_fit_peaks(vi_peak_solver *solver, vi_peak_fit *fit, int max_iterations, double tolerance);

/* Fills `density` with F, whose second index is fastest. */
void vi_evaluate_surface(vi_peak_solver *solver, const vi_peak_fit *fit, double *density);

/* A peak's sd along one axis, in cells. It has a lower limit, so that the grid resolves every peak. */
double vi_get_peak_width(double log_width);

#endif

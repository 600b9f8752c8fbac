/* Estimates a scale for each row's noise, and selects among a constant, Poisson counts, a variance that
 * follows the fitted value, and a scale that varies along the data. */
#ifndef VI_DRIVER_SCALE_SELECTION_H
#define VI_DRIVER_SCALE_SELECTION_H

#include "driver/fit.h"

/* As vi_fit_data_sets. */
vi_status vi_fit_scale_models(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                              const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);

#endif

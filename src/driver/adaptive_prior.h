/* The priors adaptive and log-smooth, and the choice that --prior auto makes among them and a single penalty.
 */
#ifndef VI_DRIVER_ADAPTIVE_PRIOR_H
#define VI_DRIVER_ADAPTIVE_PRIOR_H

#include "driver/fit.h"

/* The first setting that describes a single penalty, as the user writes it; or nullptr. */
const char *vi_find_single_penalty_setting(const vi_settings *settings);

/* As vi_fit_data_sets, for a model whose prior_choice is not VI_PRIOR_SINGLE_PENALTY. */
vi_status vi_fit_adaptive_priors(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                 const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);

#endif

/* --prior matern, and --prior auto on several axes or on scattered nodes: a mixture of Matern priors. */
#ifndef VI_DRIVER_FIELD_PRIOR_H
#define VI_DRIVER_FIELD_PRIOR_H

#include "driver/fit.h"

/* The first setting that this prior does not take, as the user writes it; or nullptr. */
const char *vi_find_field_obstacle(const vi_settings *settings);

/* The builder gives such a model a placeholder prior, which each member replaces. */
static inline bool vi_has_field_prior(const vi_model *model) {
  return model->prior_choice == VI_PRIOR_AUTO && vi_equals_ignoring_case(model->prior.name, "matern");
}

/* As vi_fit_data_sets. Each solution's log evidence is that of one member, conditional on its shape. */
vi_status vi_fit_field_priors(vi_context *cx, const vi_model *model, const vi_settings *settings,
                              vi_matrix data, vi_solution *const *solutions);

#endif

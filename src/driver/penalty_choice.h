/* The choice among identity, diff1 and diff2, where --prior auto cannot use an adaptive prior. */
#ifndef VI_DRIVER_PENALTY_CHOICE_H
#define VI_DRIVER_PENALTY_CHOICE_H

#include "driver/fit.h"

/* Fits Gaussian noise under the model's single penalty, without bounds. `pool` is reference-counted. */
vi_status vi_fit_pilots(vi_context *cx, vi_pool *pool, vi_workspace *workspace, const vi_model *model,
                        const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);

constexpr size_t VI_PENALTY_ORDER_COUNT = 3;

/* It serves all the data sets of a batch. The last two fields start as zeros. */
typedef struct {
  vi_pool *pool; /* reference-counted */
  const vi_model *original;
  const vi_settings *settings;
  vi_workspace *original_workspace;
  const vi_model *models[VI_PENALTY_ORDER_COUNT];
  vi_workspace workspaces[VI_PENALTY_ORDER_COUNT];
} vi_penalty_choice;

void vi_clear_penalty_choice(vi_penalty_choice *choice);

/* Replaces a pilot by the fit under the penalty of highest evidence. */
vi_status vi_fit_best_penalty(vi_context *cx, vi_penalty_choice *choice, vi_matrix data,
                              vi_solution *solution);

#endif

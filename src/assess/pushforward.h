/* The posterior of functions of a nonlinear problem's parameters, and of its noise. */
#ifndef VI_ASSESS_PUSHFORWARD_H
#define VI_ASSESS_PUSHFORWARD_H

#include "driver/fit.h"

/* Fills all but the names of function->rows summaries. A point method's come by the delta method, from its
 * estimate `mean`. `observations`, unless nullptr, receives the same with the noise of a new datum. */
vi_status vi_push_forward(vi_context *cx, vi_solution *solution, const vi_settings *settings,
                          const double *mean, const vi_evaluator *function, vi_summary *summaries,
                          vi_summary *observations);

/* From the centre of skewed noise to its location, and to its mean. */
vi_status vi_summarise_noise_offsets(vi_context *cx, const vi_solution *solution, const vi_settings *settings,
                                     vi_summary *offsets);

#endif

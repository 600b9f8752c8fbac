/* The posterior of each hyperparameter as weighted values, whichever way the method holds it. */
#ifndef VI_ASSESS_HYPERPARAMETER_SAMPLE_H
#define VI_ASSESS_HYPERPARAMETER_SAMPLE_H

#include "infer/fit.h"

/* A point method gives no columns. Only each column by itself has a meaning. */
vi_status vi_sample_hyperparameters(vi_context *cx, vi_pool *pool, const vi_fit *fit,
                                    vi_hyper_sample *sample);

#endif

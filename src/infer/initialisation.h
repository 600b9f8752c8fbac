/* Starting states on a dense engine. */
#ifndef VI_INFER_INITIALISATION_H
#define VI_INFER_INITIALISATION_H

#include "infer/approximation.h"

/* The smallest eta of the robust starts, over the largest squared singular value. */
constexpr double VI_MIN_START_ETA_FRACTION = 1e-6;

/* The coarsely converged variational state with the highest bound. The starts are a Gaussian fit's values
 * and, for heavy tails, three robust fits. nullptr if all fail. */
vi_status vi_find_best_start(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                             const vi_hyperparameter_values *gaussian_values, vi_approximation **best);

/* A state of a skewed model, from one of its symmetric family and with the skewness of its residuals. */
vi_status vi_start_skewed(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                          const vi_approximation *symmetric, vi_approximation **created);

#endif

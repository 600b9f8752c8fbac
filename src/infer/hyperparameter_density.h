/* The log posterior density of theta, whose states are approximations. It needs VI_LOG_DETERMINANT. */
#ifndef VI_INFER_HYPERPARAMETER_DENSITY_H
#define VI_INFER_HYPERPARAMETER_DENSITY_H

#include "infer/approximation.h"
#include "stats/log_density.h"

/* By expectation propagation at each theta. The limits are those at q. */
vi_log_density vi_make_ep_density(const vi_approximation *q);

/* By the variational bound at the marginals of q, which must outlive the density. */
vi_log_density vi_make_vb_density(const vi_approximation *q);

/* The state's own theta and value. */
vi_density_point vi_make_density_point(const vi_approximation *q);

vi_theta vi_make_theta(const vi_site_model *model, const double *coordinates);

#endif

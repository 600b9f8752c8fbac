/* Fits data sets without their uninformative rows. */
#ifndef VI_API_FIT_RESULTS_H
#define VI_API_FIT_RESULTS_H

#include "api/result.h"

/* Fills the solution of each result, which vi_create_result made, for the matching column of `data`. A model
 * with a data_offset takes one column. */
vi_status vi_fit_results(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result *const *results);

#endif

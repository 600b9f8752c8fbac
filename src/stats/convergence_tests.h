/* MCMC convergence tests. The single-chain tests follow the conventions of R's coda package. */
#ifndef VI_STATS_CONVERGENCE_TESTS_H
#define VI_STATS_CONVERGENCE_TESTS_H

#include "stats/rhat_ess.h"

/* Runs all tests on one variable. `draws` holds the chains consecutively, and `tests` has one element for
 * each chain. diagnosis->name is preserved. */
vi_status vi_diagnose_variable(vi_context *cx, const vi_rank_normaliser *normaliser, const double *draws,
                               vi_diagnosis *diagnosis, vi_chain_tests *tests);

/* Runs all tests on each column of `draws`. `pool` owns the results. */
vi_status vi_diagnose_variables(vi_context *cx, vi_pool *pool, vi_matrix draws, size_t chain_count,
                                const char *const *names, const vi_diagnosis **diagnoses);

#endif

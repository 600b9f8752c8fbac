/* Reads MCMC chains that any program wrote, and computes their convergence diagnostics. */
#ifndef VI_IO_DRAWS_H
#define VI_IO_DRAWS_H

#include "io/table.h"

typedef struct {
  vi_chain_info info;
  const vi_diagnosis *diagnoses;
  vi_matrix draws; /* chain after chain, with a column for each variable */
} vi_chain_report;

/* Overwrites the warm-up of a CmdStan file with blanks. The remaining draws keep their line numbers. */
void vi_erase_stan_warm_up(char *text);

/* Each table is one chain, or has several that a column named chain distinguishes. */
vi_status vi_diagnose_tables(vi_context *cx, vi_pool *pool, const vi_table *const *tables, size_t table_count,
                             vi_chain_report *report, vi_warning_list *warnings);

#endif

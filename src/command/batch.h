/* Solves all the data sets of a job. */
#ifndef VI_COMMAND_BATCH_H
#define VI_COMMAND_BATCH_H

#include "io/job.h"

/* Fills job->results. A set whose input or arithmetic fails gets a failed result, unless all sets do. */
vi_status vi_solve_job_sets(vi_context *cx, vi_job *job);

/* Renames the results' peaks, so that a peak has the same number in every set. */
vi_status vi_match_peaks(vi_context *cx, vi_result *const *results, size_t count);

/* Fails unless --smooth-sets applies to the job's options and data sets. */
vi_status vi_check_smoothable(vi_context *cx, const vi_job *job);

/* Replaces the parts' data by values that are smoothed across the sets. The job has independent results. */
vi_status vi_smooth_job_sets(vi_context *cx, vi_job *job);

#endif

/* Joins all data sets of a job into one part, for a fit with shared parameters. */
#ifndef VI_IO_JOINED_PARTS_H
#define VI_IO_JOINED_PARTS_H

#include "io/job.h"

vi_status vi_join_parts(vi_context *cx, vi_job *job);

#endif

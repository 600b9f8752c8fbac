/* The common code of model comparisons and sensitivity studies. */
#ifndef VI_API_STUDY_H
#define VI_API_STUDY_H

#include "api/result.h"
#include <varinv/study.h>

struct vi_study {
  vi_pool *pool; /* owns the study, and retains its results */
  vi_variant *variants;
  vi_warning_list warnings;
  vi_study_info info;
};

/* A study under construction, with a private copy of the problem that each variant modifies. */
typedef struct {
  vi_study *study;
  vi_problem problem;
  vi_array data;
} vi_study_builder;

/* Creates a study, calls `populate` with `arguments` to add its variants, and transfers it to the caller. */
vi_status vi_run_study(const vi_problem *problem, vi_array data,
                       vi_status (*populate)(vi_context *cx, vi_study_builder *builder,
                                             const void *arguments),
                       const void *arguments, vi_study **study, vi_error *error);

/* Solves builder->problem with its current options, and appends the result. The study's pool must own
 * `label`. */
vi_status vi_add_study_variant(vi_context *cx, vi_study_builder *builder, const char *label);

#endif

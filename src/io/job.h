/* The public job handle, as the writers and the commands use it. */
#ifndef VI_IO_JOB_H
#define VI_IO_JOB_H

#include "api/problem.h"
#include "io/draws.h"
#include "io/parts.h"
#include <varinv/io.h>

typedef struct vi_input {
  const char *role; /* "data", or the option that named it */
  vi_table table;
  struct vi_input *next;
} vi_input;

typedef enum { VI_SOLVING, VI_COMPARING, VI_TESTING_SENSITIVITY, VI_DIAGNOSING } vi_job_kind;

struct vi_job {
  vi_pool *pool;
  vi_problem *problem;
  vi_input *inputs, *last_input;
  const vi_table *table; /* of the first data file that was read; nullptr for a demo */
  vi_part *parts;
  vi_part *measured_parts; /* before --smooth-sets replaced their data; or nullptr */
  size_t part_count, set_count, file_count;
  bool has_stacked_part;
  vi_matrix imaginary_matrix; /* of H; or without values */
  const char *demo;
  const double *truth, *coordinates; /* a demo's */
  size_t unknown_count;
  vi_warning_list input_warnings; /* about skipped rows and labels; they are added to the first result's */

  /* The results of the last run, in the pool `findings`. */
  vi_job_kind kind;
  vi_pool result_pool;
  vi_result **results; /* of each set, or of each variant of each */
  size_t result_count;
  vi_result **selected_result; /* the only one to write; or nullptr */
  char *text;                  /* from vi_job_text, and from malloc */
  double set_weight,
      set_noise_factor; /* of --smooth-sets: its weight, or 0; the median factor on the noise sd */
  vi_study **studies;
  vi_chain_report chains;
  vi_warning_list warnings;
};

/* Reads a file, and appends it to the inputs and its warnings to input_warnings. Only the data table
 * keeps an index column. */
vi_status vi_read_job_input(vi_context *cx, vi_job *job, const char *role, const char *name,
                            vi_read_hints hints, const vi_table **table);

/* Reads the matrix that a value of --prior names. It leaves a built-in prior's without values. */
vi_status vi_read_prior_matrix(vi_context *cx, vi_job *job, const char *name, vi_array *matrix);

/* The demo's name, or the base name of the first data file. */
const char *vi_get_source_name(const vi_job *job);

const vi_part *vi_get_set_part(const vi_job *job, size_t set);

/* Declares a problem for vi_copy_part_problem, whose cache is freed at the end of the enclosing block. */
#define VI_PROBLEM_COPY(name) [[gnu::cleanup(vi_invalidate_cache)]] vi_problem name = {}

/* Makes `copy` the problem with one part's arrays and header settings. Fails if the part has a failure. */
vi_status vi_copy_part_problem(vi_context *cx, const vi_problem *problem, const vi_part *part,
                               vi_problem *copy);

/* In a job with several parts, prefixes a failed status's message with the part's name. */
vi_status vi_prefix_part_error(vi_context *cx, vi_status status, const vi_job *job, const vi_part *part);

vi_status vi_read_option_files(vi_context *cx, vi_job *job);

#endif

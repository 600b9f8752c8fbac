/* Files in and files out: all that the command line does beyond <varinv/varinv.h>. */
#ifndef VARINV_IO_H
#define VARINV_IO_H

#include <stdio.h>
#include <varinv/study.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A job joins a problem to data, remembers where they came from, and holds the results.
 * It borrows the problem, which must outlive it. */
typedef struct vi_job vi_job;

/* Reads the data file ("-" is standard input) and every file that the problem's options name. */
VI_API vi_status vi_job_read(vi_problem *problem, const char *path, vi_job **job, vi_error *error);

/* The same for a NULL-terminated list of files, each of which gives its data sets. A file that exists but
 * cannot be read becomes a failed set. */
VI_API vi_status vi_job_read_files(vi_problem *problem, const char *const *paths, vi_job **job,
                                   vi_error *error);

/* A table or an array in memory. */
typedef struct {
  vi_array values, imaginary; /* the second without values, unless the numbers are complex */
  const char *const *names;   /* of the columns; or NULL */
  /* NULL; or for each column, NULL if it holds numbers, and otherwise a text for each row. "" is missing. */
  const char *const *const *texts;
  size_t axes, shape[VI_MAX_AXES]; /* the axes after the first lie along a row, with the last fastest */
} vi_contents;

/* Reads any input file, as the problem's option decimal says. The problem owns the memory. */
VI_API vi_status vi_read_contents(vi_problem *problem, const char *name, vi_contents *contents,
                                  vi_error *error);

/* The same, with a NULL-terminated list of warnings about skipped rows. */
VI_API vi_status vi_read_contents_with_warnings(vi_problem *problem, const char *name, vi_contents *contents,
                                                const char *const **warnings, vi_error *error);

/* As vi_job_read, for data in memory, which it copies. `imaginary_matrix` is a complex H's; it is borrowed,
 * and may be without values. */
VI_API vi_status vi_job_create(vi_problem *problem, const vi_contents *data, vi_array imaginary_matrix,
                               vi_job **job, vi_error *error);

/* Sets the problem to a built-in one, and draws its noisy data. */
VI_API vi_status vi_job_demo(vi_problem *problem, const char *name, vi_job **job, vi_error *error);

/* Reads and tests anyone's chains, from a NULL-terminated list of files. The job is then ready to print. */
VI_API vi_status vi_job_diagnose(vi_problem *problem, const char *const *paths, vi_job **job,
                                 vi_error *error);
VI_API void vi_job_free(vi_job *job);

/* The name of the built-in problem at `index`, or NULL past the last. */
VI_API const char *vi_demo_at(size_t index, const char **description);

/* The data, a column for each set, or with --by the first group's; and a demo's true x, whose values are NULL
 * for other jobs. */
VI_API vi_array vi_job_data(const vi_job *job);
VI_API vi_array vi_job_truth(const vi_job *job);

/* Each replaces what the job found before. A comparison reads the files among its priors. A solve succeeds if
 * any data set does: see vi_result_failure. */
VI_API vi_status vi_job_solve(vi_job *job, vi_error *error);
VI_API vi_status vi_job_compare(vi_job *job, vi_rivals rivals, vi_error *error);
VI_API vi_status vi_job_sensitivity(vi_job *job, vi_error *error);

/* Calls vi_result_verdict on all results, in parallel. */
VI_API vi_status vi_job_assess(vi_job *job, vi_error *error);

/* A data set's result or study, owned by the job; NULL past the last. After a study, the results are those of
 * each set's variants in turn. */
VI_API vi_result *vi_job_result(const vi_job *job, size_t index);
VI_API const vi_study *vi_job_study(const vi_job *job, size_t set);

/* The data behind the result at `index`. */
typedef struct {
  const char *name; /* NULL without each, by and several files */
  vi_array data;
  const double *t;    /* the data's places, or the model's only variable; or NULL */
  const size_t *rows; /* each datum's row in the table, from 0; NULL if they are the table's */
  bool stacked;       /* the real parts come first, and then the imaginary ones */
  /* What figures call the unknowns' places, the solution, t and the data; and which have a log scale. */
  const char *labels[4];
  bool logarithmic[4];
} vi_data_set;
VI_API vi_data_set vi_job_data_set(const vi_job *job, size_t index);

/* For a kernel with two axes, each unknown's position along the second; VI_PLACES has that along the first.
 * `values` is NULL for any other model. */
VI_API vi_status vi_result_second_positions(vi_result *result, const double **values, vi_error *error);

/* Of all that the job found. */
VI_API bool vi_job_converged(const vi_job *job);

/* The table is the solution, a study's figures, or the tests of chains. */
typedef enum {
  VI_PRINT_SUMMARY,
  VI_PRINT_JSON,
  VI_PRINT_SOLUTION,
  VI_PRINT_FIT,
  VI_PRINT_TABLE,
  VI_PRINT_WARNINGS
} vi_print_format;

VI_API vi_status vi_job_print(vi_job *job, vi_print_format format, FILE *stream, vi_error *error);

/* The same as text, which the job owns until the next call. */
VI_API vi_status vi_job_text(vi_job *job, vi_print_format format, const char **text, vi_error *error);

/* Limits what is printed and saved to the result at `index`. An index past the last lifts that. */
VI_API void vi_job_focus(vi_job *job, size_t index);

/* Writes the report alone, whole or not at all. */
VI_API vi_status vi_job_report(vi_job *job, const char *path, vi_error *error);

/* Writes summary.json, the report with its figures, and the job's tables and arrays: all of them whole, or
 * none. `command` is a NULL-terminated list of words to record, or NULL. */
VI_API vi_status vi_job_save(vi_job *job, const char *directory, const char *const *command, vi_error *error);

/* Writes a demo's matrix or psf, d.csv and truth.csv. */
VI_API vi_status vi_job_export(vi_job *job, const char *directory, vi_error *error);

#ifdef __cplusplus
}
#endif
#endif

/* The writers of a job's results. They require the thread's locale to be C. */
#ifndef VI_IO_WRITE_H
#define VI_IO_WRITE_H

#include "api/result.h"
#include "io/job.h"

/* A result, with all the lazily computed quantities that the writers need. */
typedef struct {
  vi_result *result;
  const vi_info *info;
  size_t set;
  const char *set_name;      /* nullptr without --each, --by and several files */
  const vi_variant *variant; /* nullptr outside a study */
  const vi_part *part;
  const double *data; /* `data_stride` apart */
  size_t data_stride;
  const double *t; /* the data's coordinates, or the model's only variable; or nullptr */
  const double *vectors[VI_RESULT_VECTORS];
  const double *map_estimate; /* only for the JSON */
  const vi_summary *hyperparameters, *derived;
  const size_t *outliers, *missing; /* row numbers in the file, from 1 */
  size_t hyperparameter_count, derived_count, outlier_count, missing_count;
  const vi_verdict *verdict;
  vi_chain_report chains; /* its `list` is nullptr unless the result was sampled */
  double relative_error;  /* relative to a demo's truth; else NaN */
} vi_result_report;

static inline bool vi_has_noise_scale(const vi_result_report *report) {
  return vi_has_free_scale(vi_get_likelihood(report->result->solution.family));
}

/* Sigma comes first. Without a noise scale it is the constant 1, which only the JSON lists. */
static inline size_t vi_get_first_listed_hyperparameter(const vi_result_report *report) {
  return vi_has_noise_scale(report) ? 0 : 1;
}

typedef struct vi_output vi_output;
typedef vi_status vi_writer(vi_context *cx, const vi_output *output, FILE *stream);

typedef struct {
  const char *name;
  vi_writer *write;
  size_t set, chain; /* `set` is also a figure's index, or an array's role */
} vi_output_file;

struct vi_output {
  const vi_job *job;
  vi_result_report *reports; /* one for each data set, or for each variant of each */
  size_t count;
  vi_job_kind kind; /* VI_SOLVING if the job is limited to one result */
  const char *const *command;
  const vi_output_file *file; /* the file being saved; nullptr for a stream */
  const struct vi_page *page;
};

vi_writer vi_write_summary, vi_write_json, vi_write_solution, vi_write_fit, vi_write_prediction,
    vi_write_derived, vi_write_draws, vi_write_warnings;
vi_writer vi_write_study_summary, vi_write_study_json, vi_write_study_table;
vi_writer vi_write_diagnostics_summary, vi_write_diagnostics_json, vi_write_diagnostics_table;
vi_writer vi_write_npy; /* of the role that is the file's `set` */
vi_writer vi_write_demo_matrix, vi_write_demo_data, vi_write_demo_truth;

/* Sections of the printed summaries. The diagnostics cover the variables that vi_should_list_variable
 * selects. */
void vi_print_problem(const vi_output *output, FILE *stream);
void vi_print_method(const vi_result_report *report, FILE *stream);
void vi_print_warnings(const vi_output *output, const char *prefix, FILE *stream);
void vi_print_chains(const vi_chain_report *chains, FILE *stream);
void vi_print_diagnostics(const vi_chain_report *chains, size_t listed_count, bool has_moments, FILE *stream);

/* A variable's mean, sd, R-hat, bulk, tail and spectral ESS, lag-1 autocorrelation, largest Geweke z-score,
 * and the number of stationary chains. */
constexpr int VI_CHAIN_STATISTIC_COUNT = 9;
void vi_get_chain_statistics(const vi_diagnosis *diagnosis, size_t chain_count, double *statistics);

/* True for the first `listed_count` variables, and for two others with the worst R-hat or ESS. Each true
 * result increments `shown_count`. */
bool vi_should_list_variable(const vi_chain_report *chains, size_t variable, size_t listed_count,
                             size_t *shown_count);

/* The first report whose data set did not fail; or the first, if the output has no other. */
const vi_result_report *vi_get_first_solved_report(const vi_output *output);

/* The quantities of a series' tables: a nonlinear model's parameters, and then the derived quantities. */
size_t vi_count_quantities(const vi_result_report *report);
vi_summary vi_get_quantity(const vi_result_report *report, size_t index);

/* All NaN if the result has no quantity of that name. */
vi_summary vi_find_quantity(const vi_result_report *report, const char *name);

/* Lists at most `max_count` names of quantities that compare the sets, and returns their number. */
size_t vi_list_series_quantities(const vi_output *output, const char **names, size_t max_count);

/* The K of a name peakK_SUFFIX, or 0. */
size_t vi_parse_peak_number(const char *name, const char **suffix);

/* Enough significant digits to resolve the second digit of the sd, and at least `min_count`. */
int vi_count_required_digits(double value, double sd, int min_count);

/* The text is empty if the unit is not known. The name "x" stands for the grid. */
typedef struct {
  char text[40];
} vi_unit;
vi_unit vi_get_quantity_unit(const vi_result_report *report, const char *name);

/* The JSON key and .npy name of a vector; nullptr if it appears only in CSV. */
const char *vi_get_vector_name(vi_result_role role);

static inline size_t vi_get_vector_length(const vi_result_report *report, vi_result_role role) {
  return vi_get_role_length(report->info, role);
}

/* True if this vector has the same length in all the results. */
bool vi_have_equal_lengths(const vi_output *output, vi_result_role role);

/* CSV cells: numbers followed by a newline, and a user's text followed by `terminator`. */
void vi_write_csv_row(FILE *stream, const double *values, size_t count, size_t stride);
vi_status vi_write_csv_text(vi_context *cx, FILE *stream, const char *text, char terminator);

typedef struct {
  const char *directory; /* nullptr if the files' names are paths */
  bool has_manifest;     /* the files replace all the outputs of the previous run there */
} vi_destination;

/* Writes all the files completely, or leaves the previous ones unchanged. */
vi_status vi_write_files(vi_context *cx, vi_destination destination, const vi_output_file *files,
                         size_t count, const vi_output *output);

/* Flushes, and reports any failure of the stream. */
vi_status vi_flush_stream(vi_context *cx, FILE *stream);

#endif

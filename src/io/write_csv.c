/* Results and demos as CSV. Numbers round-trip exactly, and a non-finite one is an empty cell. */
#include "io/write.h"

#include "base/decimal.h"
#include <csv.h>
#include <ctype.h>
#include <math.h>
#include <string.h>

static void write_cell(FILE *stream, double value, char terminator) {
  char text[VI_MAX_DECIMAL_LENGTH + 1];
  char *end = isfinite(value) ? vi_format_decimal(text, value) : text;
  *end++ = terminator;
  fwrite_unlocked(text, 1, (size_t)(end - text), stream);
}

void vi_write_csv_row(FILE *stream, const double *values, size_t count, size_t stride) {
  for (size_t k = 0; k < count; k++)
    write_cell(stream, values[k * stride], k + 1 < count ? ',' : '\n');
}

/* A leading apostrophe keeps a spreadsheet from running a user's name as a formula. */
vi_status vi_write_csv_text(vi_context *cx, FILE *stream, const char *text, char terminator) {
  VI_SCRATCH(scratch);
  const char *escaped = vi_format_string(&scratch, "%s%s", strspn(text, "=+-@\t\r") ? "'" : "", text);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (text[strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz._0123456789")] == '\0' &&
      isalpha((unsigned char)*text))
    fputs(text, stream);
  else
    csv_fwrite(stream, escaped, strlen(escaped));
  fputc(terminator, stream);
  return VI_OK;
}

static const char *get_leading_header(const vi_output *output) {
  const vi_result_report *report = output->reports;
  if (report->variant)
    return report->set_name ? "set,model," : "model,";
  return report->set_name ? "set," : "";
}

typedef enum { UNKNOWNS, DATA, PREDICTIONS } row_kind;
typedef void row_writer(const vi_output *output, size_t set, size_t row, FILE *stream);

static size_t count_rows(const vi_result_report *report, row_kind kind) {
  if (kind == PREDICTIONS)
    return vi_result_prediction(report->result)->points.rows;
  return kind == DATA ? report->info->data_count : report->info->unknown_count;
}

static vi_status write_rows(vi_context *cx, const vi_output *output, row_kind kind, row_writer *write,
                            FILE *stream) {
  for (size_t set = 0; set < output->count; set++) {
    const vi_result_report *report = &output->reports[set];
    const size_t count = count_rows(report, kind);
    for (size_t row = 0; row < count; row++) {
      if (report->set_name)
        VI_TRY(vi_write_csv_text(cx, stream, report->set_name, ','));
      if (report->variant)
        VI_TRY(vi_write_csv_text(cx, stream, report->variant->label, ','));
      if (kind == UNKNOWNS && report->info->names)
        VI_TRY(vi_write_csv_text(cx, stream, report->info->names[row], ','));
      write(output, set, row, stream);
    }
  }
  return VI_OK;
}

static void write_solution_row(const vi_output *output, size_t set, size_t j, FILE *stream) {
  const double *const *vectors = output->reports[set].vectors;
  const double *truth = output->job->truth;
  const double mode = output->reports[set].result->map_estimate[j];
  const double *second_positions = output->reports[set].result->second_positions;
  write_cell(stream, vectors[VI_PLACES][j], ',');
  if (second_positions)
    write_cell(stream, second_positions[j], ',');
  const double row[] = {vectors[VI_CELL_WIDTHS][j],
                        vectors[VI_MEAN][j],
                        vectors[VI_SD][j],
                        vectors[VI_LOWER][j],
                        vectors[VI_UPPER][j],
                        truth ? truth[j] : mode,
                        mode};
  vi_write_csv_row(stream, row, VI_COUNT(row) - !truth, 1);
}

vi_status vi_write_solution(vi_context *cx, const vi_output *output, FILE *stream) {
  for (size_t set = 0; set < output->count; set++)
    VI_TRY(vi_result_map_estimate(output->reports[set].result, &(const double *){}, cx->error));
  fprintf(stream, "%s%sx,%swidth,mean,sd,lower,upper%s,map_estimate\n", get_leading_header(output),
          output->reports->info->names ? "name," : "", output->reports->result->second_positions ? "x2," : "",
          output->job->truth ? ",truth" : "");
  return write_rows(cx, output, UNKNOWNS, write_solution_row, stream);
}

static void write_fit_row(const vi_output *output, size_t set, size_t i, FILE *stream) {
  const vi_result_report *report = &output->reports[set];
  const vi_column_roles *columns = &report->part->columns;
  const size_t *row_numbers = report->part->row_indices;
  const double *const *vectors = report->vectors;
  const double *t = columns->role_values[VI_ROLE_T];
  const double *sigma = columns->role_values[VI_ROLE_SIGMA];
  const vi_array variables = report->part->arrays[VI_VARIABLES];
  const double first_variable = variables.values ? VI_AT(variables, i, 0) : NAN;
  const bool is_imaginary_part = report->part->is_stacked && 2 * i >= columns->data.rows;
  const double d = report->data[i * report->data_stride];
  const double row[] = {(double)(row_numbers ? row_numbers[i] : i) + 1,
                        t ? t[i] : first_variable,
                        d,
                        sigma ? sigma[i] : NAN,
                        vectors[VI_FITTED][i],
                        vectors[VI_FITTED_SD][i],
                        d - vectors[VI_FITTED][i],
                        vectors[VI_LOO_RESIDUAL][i],
                        vectors[VI_LATENT_W][i],
                        vectors[VI_LATENT_Z][i],
                        is_imaginary_part};
  vi_write_csv_row(stream, row, VI_COUNT(row) - !output->job->has_stacked_part, 1);
}

vi_status vi_write_fit(vi_context *cx, const vi_output *output, FILE *stream) {
  fprintf(stream, "%srow,t,d,sigma,fitted,fitted_sd,residual,loo_residual,w,z%s\n",
          get_leading_header(output), output->job->has_stacked_part ? ",imaginary" : "");
  return write_rows(cx, output, DATA, write_fit_row, stream);
}

static void write_prediction_row(const vi_output *output, size_t set, size_t i, FILE *stream) {
  const vi_prediction *prediction = vi_result_prediction(output->reports[set].result);
  const double row[] = {prediction->values[i].mean,        prediction->values[i].sd,
                        prediction->values[i].lower,       prediction->values[i].upper,
                        prediction->observations[i].lower, prediction->observations[i].upper};
  for (size_t v = 0; v < prediction->points.cols; v++)
    write_cell(stream, VI_AT(prediction->points, i, v), ',');
  vi_write_csv_row(stream, row, VI_COUNT(row), 1);
}

vi_status vi_write_prediction(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_prediction *prediction = vi_result_prediction(output->reports->result);
  fputs(get_leading_header(output), stream);
  for (size_t v = 0; v < prediction->points.cols; v++)
    VI_TRY(vi_write_csv_text(cx, stream, prediction->names[v], ','));
  fputs("mean,sd,lower,upper,observation_lower,observation_upper\n", stream);
  return write_rows(cx, output, PREDICTIONS, write_prediction_row, stream);
}

vi_status vi_write_derived(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_job *job = output->job;
  fputs("set,name,mean,sd,lower,median,upper\n", stream);
  for (const vi_result_report *report = output->reports; report < output->reports + output->count; report++)
    for (size_t k = 0; k < vi_count_quantities(report); k++) {
      const vi_summary quantity = vi_get_quantity(report, k);
      const double row[] = {quantity.mean, quantity.sd, quantity.lower, quantity.median, quantity.upper};
      VI_TRY(
          vi_write_csv_text(cx, stream, report->set_name ? report->set_name : vi_get_source_name(job), ','));
      VI_TRY(vi_write_csv_text(cx, stream, quantity.name, ','));
      vi_write_csv_row(stream, row, VI_COUNT(row), 1);
    }
  return VI_OK;
}

static vi_status write_array(vi_array array, FILE *stream) {
  for (size_t i = 0; i < array.rows; i++)
    vi_write_csv_row(stream, array.values + i * array.row_stride, array.cols, array.col_stride);
  return VI_OK;
}

/* A sparse matrix is written in Matrix Market format. */
vi_status vi_write_demo_matrix(vi_context *, const vi_output *output, FILE *stream) {
  const vi_problem *problem = output->job->problem;
  const vi_sparse_matrix matrix = problem->sparse[0];
  if (!matrix.starts)
    return write_array(problem->psf.values
                           ? vi_row_major(problem->psf.values, problem->psf.shape[0], problem->psf.shape[1])
                           : problem->arrays[VI_MATRIX],
                       stream);
  fprintf(stream, "%%%%MatrixMarket matrix coordinate real general\n%zu %zu %d\n", matrix.rows, matrix.cols,
          matrix.starts[matrix.rows]);
  for (size_t i = 0; i < matrix.rows; i++)
    for (int entry = matrix.starts[i]; entry < matrix.starts[i + 1]; entry++) {
      fprintf(stream, "%zu %d ", i + 1, matrix.columns[entry] + 1);
      vi_write_csv_row(stream, matrix.values + entry, 1, 1);
    }
  return VI_OK;
}

vi_status vi_write_demo_data(vi_context *, const vi_output *output, FILE *stream) {
  const vi_problem *problem = output->job->problem;
  const vi_array data = vi_job_data(output->job);
  size_t shape[VI_MAX_AXES];
  const bool is_image = problem->psf.values && vi_parse_shape(problem->options.shape, shape) == 2;
  return write_array(is_image ? vi_row_major(data.values, shape[0], shape[1]) : data, stream);
}

vi_status vi_write_demo_truth(vi_context *, const vi_output *output, FILE *stream) {
  return write_array(vi_job_truth(output->job), stream);
}

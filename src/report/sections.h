/* The sections of a report, and the helpers that they share. */
#ifndef VI_REPORT_SECTIONS_H
#define VI_REPORT_SECTIONS_H

#include "api/result.h"
#include "report/page.h"

typedef vi_status vi_section_builder(vi_context *cx, vi_page *page, const vi_result_report *report);

/* In page order. Each omits whatever the result does not contain. */
vi_section_builder vi_add_solution_section, vi_add_estimates_table, vi_add_fit_section,
    vi_add_residuals_section, vi_add_hyperparameters_section, vi_add_regularisation_section,
    vi_add_convergence_section;

/* The figures of the fit and residuals sections when the data are an image or a volume. */
bool vi_has_image_data(const vi_result_report *report);
vi_section_builder vi_add_fitted_images, vi_add_residual_image;

/* Adds diagnostics and traces of the first `listed_count` variables, and of the worst-mixing others. */
vi_status vi_add_chain_diagnostics(vi_context *cx, vi_page *page, const vi_chain_report *chains,
                                   size_t listed_count);

/* The solution of a kernel with two axes. */
vi_section_builder vi_add_contour_map;

/* Compares the output's data sets: their solutions, and their derived quantities. */
vi_status vi_add_series_section(vi_context *cx, vi_page *page, const vi_output *output);

/* Each returns a label such as "rg (nm)", without the brackets if the unit is not known. */
const char *vi_append_unit(vi_page *page, const char *label, vi_unit unit);
const char *vi_label_quantity(vi_page *page, const vi_result_report *report, const char *name);

/* Marks the peaks with their numbers, and adds the grid's unit to the x axis. */
void vi_annotate_solution_figure(vi_page *page, const vi_result_report *report, vi_figure *figure);

/* Adds sentences on the kernel's equation, the header's settings and --smooth-sets. */
void vi_describe_kernel_model(vi_page *page, const vi_result_report *report);

/* Plots the means of `count` results in one figure, with the first one's interval if `with_interval`. */
vi_status vi_add_solution_overlay(vi_context *cx, vi_page *page, const vi_result_report *reports,
                                  size_t count, bool with_interval);

/* `reports` holds one report for each of the study's variants. */
vi_status vi_add_study_section(vi_context *cx, vi_page *page, const vi_result_report *reports,
                               const vi_study_info *study);

/* Grades all the results on the page, and lists the reasons. */
void vi_add_verdict(vi_page *page);

/* `report` is nullptr on a page of chain diagnostics. */
void vi_add_methods_section(vi_page *page, const vi_result_report *report);

/* The axes of the grid coordinates (x), the solution, the data coordinates (t) and the data (d). */
typedef struct {
  vi_axis x, solution, t, d;
} vi_plot_axes;
vi_plot_axes vi_choose_plot_axes(const vi_job *job, const vi_result_report *report);

/* Adds a row-major array of 2 or 3 dimensions as an image. Of a volume it shows the middle slice. */
vi_figure *vi_add_image(vi_page *page, const char *name, const char *caption, const double *values,
                        size_t axis_count, const size_t *shape);

/* Adds a kernel density estimate of `samples`, and shades the interval of `summary`. `weights` sum to 1, or
 * are nullptr for equal weights. Adds nothing if the interval has zero or infinite width. */
vi_status vi_add_density(vi_context *cx, vi_page *page, const char *name, const vi_summary *summary,
                         const double *samples, const double *weights, size_t count);

/* Returns a hyperparameter's description with its symbol, or `name` itself if it has none. */
const char *vi_get_hyperparameter_label(const char *name);

/* Returns NaN if the result has no hyperparameter of that name. */
double vi_get_hyperparameter_median(const vi_result_report *report, const char *name);

/* Returns a label such as "95% interval". */
const char *vi_format_interval_label(vi_page *page, const vi_result_report *report);

#endif

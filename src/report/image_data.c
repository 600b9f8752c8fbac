/* The figures of the fit and the residuals when the data are an image or a volume. */
#include "report/sections.h"

#include <math.h>

bool vi_has_image_data(const vi_result_report *report) {
  return report->result->solution.model->convolved && report->info->axes > 1;
}

/* A convolution's data have the shape of its unknowns. */
static vi_figure *add_data_image(vi_page *page, const vi_result_report *report, const char *name,
                                 const char *caption, const double *values) {
  return vi_add_image(page, name, caption, values, report->info->axes, report->info->shape);
}

vi_status vi_add_fitted_images(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const double *data = vi_copy_to_page(page, report->data, report->info->data_count, report->data_stride);
  VI_TRY(vi_check_allocation(cx, page->pool));
  const char *data_caption = report->missing_count ? "The data. Missing pixels are pink." : "The data.";
  vi_figure *data_figure = add_data_image(page, report, "data", data_caption, data);
  vi_figure *fit_figure = add_data_image(
      page, report, "fit", "The solution convolved with the point-spread function, on the same grey scale.",
      report->vectors[VI_FITTED]);
  fit_figure->colour_axis.label = vi_choose_plot_axes(page->output->job, report).d.label;
  fit_figure->colour_map = VI_GREYSCALE;
  data_figure->colour_axis = fit_figure->colour_axis;
  data_figure->colour_map = VI_GREYSCALE;
  return VI_OK;
}

vi_status vi_add_residual_image(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_solution *solution = &report->result->solution;
  const vi_residuals *residuals = &solution->fit.residuals;
  const double threshold = vi_get_outlier_threshold(residuals->count);
  const vi_matrix z_scores = vi_allocate_matrix(page->pool, report->info->data_count, 1);
  VI_TRY(vi_check_allocation(cx, page->pool));
  vi_fill_matrix(z_scores, NAN);
  for (size_t i = 0; i < residuals->count; i++) {
    const size_t pixel = vi_get_source_row(solution->whitening, i);
    z_scores.values[pixel] = fmin(fmax(residuals->z_score[i], -threshold), threshold);
  }
  vi_figure *figure = add_data_image(page, report, "residuals",
                                     "Standardised leave-one-out residuals. Outliers have the darkest "
                                     "colours. A pattern indicates an error in the model.",
                                     z_scores.values);
  figure->colour_axis =
      (vi_axis){.label = "leave-one-out residual (sd)", .low = -threshold, .high = threshold};
  figure->colour_map = VI_DIVERGING;
  return VI_OK;
}

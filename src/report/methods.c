/* The methods section: a paragraph on the model and the inference, worded for use in a paper. */
#include "report/sections.h"

#include "base/text.h"
#include "infer/method.h"
#include "infer/posterior/implicit_components.h"
#include <math.h>

static const char *describe_boundary(const vi_options *options, const vi_model *model) {
  if (options->boundary == VI_BOUNDARY_EXTEND || (options->boundary == VI_UNSET && model->image))
    return "open";
  if (options->boundary == VI_BOUNDARY_ZERO)
    return "zero";
  return options->boundary == VI_BOUNDARY_PERIODIC ? "periodic" : "reflecting";
}

static void describe_problem(vi_page *page, const vi_result_report *report) {
  const vi_options *options = &report->result->options;
  const vi_model *model = report->result->solution.model;
  const vi_grid *grid = &model->grid;
  const size_t row_count = report->info->data_count - report->result->solution.missing_count;
  vi_add_text(page, "We estimated %zu unknowns from %zu %sdata with varinv %s. ", report->info->unknown_count,
              model->stacked ? row_count / 2 : row_count, model->stacked ? "complex " : "", vi_version());
  if (options->model)
    vi_add_text(page, "The model was %s", options->model);
  else if (options->kernel)
    vi_add_text(page, "The forward model was the kernel %s", options->kernel);
  else if (model->convolved)
    vi_add_text(page, "The forward model was a convolution, with %s boundaries",
                describe_boundary(options, model));
  else
    vi_add_text(page, "The forward model was %s", model->nonlinear ? "nonlinear" : "linear");
  if (grid->position)
    vi_add_text(page, ", on a %sgrid from %.4g to %.4g", grid->is_logarithmic ? "logarithmic " : "",
                grid->position[0], grid->position[grid->size - 1]);
  if (model->extra.cols)
    vi_add_text(page, ", with %zu unpenalised %s", model->extra.cols,
                model->extra.cols > 1 ? "terms" : "term");
  if (report->result->solution.background != 0)
    vi_add_text(page, ", with a known background of %g", report->result->solution.background);
  vi_add_text(page, ". ");
}

/* A prior without a row here is the user's matrix. */
static const char *get_prior_description(const char *name) {
  static const struct {
    const char *name, *description;
  } PRIORS[] = {{"identity", "Gaussian in the unknowns"},
                {"diff1", "Gaussian in their first differences"},
                {"diff2", "Gaussian in their second differences"},
                {"tv", "a Laplace distribution on their first differences (total variation)"},
                {"sparse", "a Laplace distribution on the unknowns"},
                {"penalties", "Gaussian, with a sum of penalties that each had their own weight"},
                {"adaptive", "a Gaussian process plus a few atoms, averaged over their kinds"},
                {"log-smooth", "smooth in the logarithm of the unknowns, averaged with sums of peaks"},
                {"edges", "a heavy-tailed Gaussian scale mixture on their gradient"},
                {"spikes", "a constant background plus a few positive point sources"},
                {"none", "flat"}};
  for (size_t k = 0; k < VI_COUNT(PRIORS); k++)
    if (vi_equals_ignoring_case(name, PRIORS[k].name))
      return PRIORS[k].description;
  return "given by a matrix L, and Gaussian in Lx";
}

static void describe_prior(vi_page *page, const vi_result_report *report) {
  const vi_options *options = &report->result->options;
  if (options->param_prior && options->settings.method != VI_LSQ)
    vi_add_text(page, "The priors were %s, and otherwise flat", options->param_prior);
  else
    vi_add_text(page, "The prior was %s", get_prior_description(report->info->prior));
  vi_add_text(page, report->result->solution.model->bounds.low ? ", within bounds. " : ". ");
}

static void describe_noise(vi_page *page, const vi_result_report *report) {
  const vi_solution *solution = &report->result->solution;
  const vi_model *model = solution->model;
  const vi_options *options = &report->result->options;
  vi_add_text(page, "The %s %s",
              options->settings.log_errors ? "errors were multiplicative, and their logarithms were"
                                           : "noise was",
              vi_get_likelihood(solution->family)->description);
  if (solution->scale_model == VI_SCALE_FITTED)
    vi_add_text(page, ", with a variance that follows the fitted value");
  else if (solution->scale_model == VI_SCALE_SMOOTH)
    vi_add_text(page, ", with a scale that varies along the data");
  else if (solution->has_working_weights)
    vi_add_text(page, ", fitted by iteratively reweighted least squares");
  else if (model->sigmas)
    vi_add_text(page, ", in proportion to %s",
                model->relative_sigmas ? "the data's magnitude" : "the declared sigmas");
  else if (model->covariance.values)
    vi_add_text(page, ", in proportion to the declared covariance");
  if (!isnan(options->settings.gain))
    vi_add_text(page, ", with a gain of %g", options->settings.gain);
  if (options->settings.read_noise > 0)
    vi_add_text(page, ", with a read noise of sd %g", options->settings.read_noise);
  if (solution->correlated)
    vi_add_text(page, ", with first-order autoregressive correlation");
  if (model->has_stationary_noise)
    vi_add_text(page, ", with a stationary spectrum");
  if (solution->fit.groups.count > 1)
    vi_add_text(page, ", with a scale for each of %zu groups", solution->fit.groups.count);
  if (options->settings.scale_model == VI_SCALE_COLUMN)
    vi_add_text(page, ", with the scale model %s", options->scale_model);
  if (vi_get_noise_family(&options->settings) == VI_NOISE_AUTO && vi_get_method(&options->settings)->sites)
    vi_add_text(page, "; the family was chosen by tests of the residuals and by the evidence");
  vi_add_text(page, ". ");
}

static void describe_hyperpriors(vi_page *page, const vi_result_report *report) {
  const vi_settings *settings = &report->result->options.settings;
  for (size_t k = vi_get_first_listed_hyperparameter(report); k < report->hyperparameter_count; k++)
    if (report->hyperparameters[k].sd == 0)
      vi_add_text(page, "The %s was fixed at %.4g. ",
                  vi_get_hyperparameter_label(report->hyperparameters[k].name),
                  report->hyperparameters[k].mean);
  if (!vi_get_method(settings)->bayesian)
    return;
  const bool has_gamma_hyperpriors = settings->preset == VI_PRESET_PUBLISHED ||
                                     !isnan(settings->lambda_prior.shape) ||
                                     !isnan(settings->tau_prior.shape) || !isnan(settings->adapt);
  vi_add_text(page, has_gamma_hyperpriors ? "The precisions had the Gamma hyperpriors that the options set. "
                                          : "Unknown scales had log-uniform priors. ");
}

static void describe_inference(vi_page *page, const vi_result_report *report) {
  static const char *const METHODS[] = {
      [VI_REFINED] =
          "The posterior was approximated by variational Bayes and expectation propagation, and the "
          "hyperparameters were integrated out numerically",
      [VI_VB] = "The posterior was approximated by mean-field variational Bayes",
      [VI_VB_POINT] =
          "The solution is a variational point estimate, with the covariance at its hyperparameters",
      [VI_MAP] = "The solution is the joint mode with the hyperparameters, and its covariance is conditional "
                 "on them",
      [VI_TIKHONOV] = "The solution is the Tikhonov estimate, and its covariance is conditional on the "
                      "regularisation weight",
      [VI_LSQ] = "The solution is the least-squares estimate, with classical standard errors"};
  const vi_settings *settings = &report->result->options.settings;
  const vi_fit *fit = &report->result->solution.fit;
  const vi_implicit_posterior *field = fit->posterior.implicit;
  const bool is_conjugate =
      settings->method == VI_REFINED && !fit->posterior.noise_models && !report->info->names;
  if (fit->chains)
    vi_add_text(
        page,
        "The posterior was sampled by Markov chain Monte Carlo, in %zu chains of %zu draws (R-hat at most "
        "%.3f)",
        fit->chains->info.count, fit->chains->info.length, fit->chains->info.worst.r_hat);
  else if (vi_has_adaptive_prior(report->result->solution.model))
    vi_add_text(page, "The posterior is a model average, represented by %zu draws",
                fit->sample->unknowns.rows);
  else if (report->result->solution.model->image)
    vi_add_text(page, "The posterior was approximated by expectation propagation with shared site "
                      "precisions (VAMP), with the hyperparameters at their mode");
  else if (field && fit->posterior.noise_models)
    vi_add_text(page, "The posterior was approximated by %s, with the hyperparameters at their mode",
                field->has_ep_sites ? "expectation propagation" : "mean-field variational Bayes");
  else if (is_conjugate && field && field->probe_count)
    vi_add_text(page,
                "The mean was found by conjugate gradients, with the free hyperparameters integrated out");
  else if (is_conjugate)
    vi_add_text(page, "The posterior is exact, with the free hyperparameters integrated out");
  else
    vi_add_text(page, "%s", METHODS[settings->method == VI_MCMC ? VI_REFINED : settings->method]);
}

static void describe_method(vi_page *page, const vi_result_report *report) {
  static const char *const RULES[] = {"generalised cross-validation", "the L-curve criterion",
                                      "the discrepancy principle"};
  const vi_settings *settings = &report->result->options.settings;
  const vi_fit *fit = &report->result->solution.fit;
  const vi_implicit_posterior *field = fit->posterior.implicit;
  describe_inference(page, report);
  if (settings->method == VI_TIKHONOV && isnan(settings->eta) && isnan(settings->lambda))
    vi_add_text(page, ", which was chosen by %s",
                RULES[settings->rule == VI_UNSET ? VI_GCV : settings->rule]);
  if (report->info->names && !fit->chains)
    vi_add_text(page, fit->sample
                          ? ". The model was linearised, and the result corrected by importance sampling"
                          : ". The model was linearised at the solution");
  if (field && field->probe_count)
    vi_add_text(page, ". The sds come from %zu perturbed solves, with a typical Monte Carlo error of %.1f%%",
                field->probe_count, 100 * field->sd_error);
  vi_add_text(page, ". Intervals are central, pointwise %g%% intervals.", 100 * report->info->level);
}

void vi_add_methods_section(vi_page *page, const vi_result_report *report) {
  const vi_job_kind kind = page->output->kind;
  vi_add_element(page, "h2", "Methods");
  vi_add_html(page, "<p>");
  if (report) {
    if (report->set_name)
      vi_add_text(page, "This describes the data set %s; each of the others was treated in the same way. ",
                  report->set_name);
    describe_problem(page, report);
    vi_describe_kernel_model(page, report);
    describe_prior(page, report);
    describe_noise(page, report);
    describe_hyperpriors(page, report);
    describe_method(page, report);
  }
  if (kind == VI_COMPARING)
    vi_add_text(page, " Models were ranked by WAIC and by Pareto-smoothed leave-one-out cross-validation.");
  if (kind == VI_TESTING_SENSITIVITY)
    vi_add_text(page, " The fit was repeated with one assumption changed at a time.");
  if (kind == VI_DIAGNOSING)
    vi_add_text(
        page,
        "We tested the chains with varinv %s: by the rank-normalised split R-hat, by the bulk and 5%% "
        "tail effective sample sizes, and by the Geweke and Heidelberger-Welch tests.",
        vi_version());
  vi_add_html(page, "</p>");
}

#include "driver/noise_rule.h"

#include "base/text.h"

static constexpr int AR1_COMPLEXITY = 3;

static int get_complexity(const vi_noise_score *score) {
  return vi_get_likelihood(score->family)->complexity + (score->correlated ? AR1_COMPLEXITY : 0);
}

size_t vi_select_noise(const vi_noise_score *scores, size_t count) {
  if (isnan(scores[count - 1].log_evidence))
    return count - 1;
  size_t best = 0;
  for (size_t k = 1; k < count; k++)
    if (!scores[k].objection && scores[k].log_evidence > scores[best].log_evidence)
      best = k;
  size_t simplest = best;
  for (size_t k = 0; k < count; k++) {
    const bool is_plausible = scores[k].log_evidence > scores[best].log_evidence - VI_NOISE_EVIDENCE_MARGIN;
    const bool is_admissible = k == 0 || !scores[k].objection;
    if (is_plausible && is_admissible && get_complexity(&scores[k]) < get_complexity(&scores[simplest]))
      simplest = k;
  }
  return simplest;
}

static const char *get_correlation_suffix(const vi_noise_score *score) {
  return score->correlated ? " with ar1" : "";
}

const char *vi_explain_noise_selection(vi_pool *pool, const vi_noise_score *scores, size_t count,
                                       size_t selected) {
  const vi_noise_choice family = scores[selected].family;
  if (isnan(scores[count - 1].log_evidence))
    return vi_format_string(pool, "%s noise: the residuals of a Gaussian fit %s", vi_get_noise_name(family),
                            family == VI_NOISE_T ? "have heavy tails or outliers" : "are skewed");
  char list[500] = "";
  for (size_t k = 0; k < count; k++) {
    vi_append_formatted(list, sizeof list, "%s%s%s %.1f", k ? ", " : "", vi_get_noise_name(scores[k].family),
                        get_correlation_suffix(&scores[k]), scores[k].log_evidence);
    if (k != selected && scores[k].objection)
      vi_append_formatted(list, sizeof list, " (ruled out: %s)", scores[k].objection);
  }
  return vi_format_string(pool, "%s noise%s is the simplest that the log evidence does not reject: %s",
                          vi_get_noise_name(family), get_correlation_suffix(&scores[selected]), list);
}

const char *vi_explain_gaussian_noise(bool was_correlation_tested) {
  return was_correlation_tested ? "gaussian noise: the residuals look normal and uncorrelated"
                                : "gaussian noise: the residuals look normal";
}

/* A burst of gross errors begins and ends abruptly, but a misfit grows gradually out of the noise. */
const char *vi_object_to_outliers(const double *errors, size_t count, double threshold) {
  size_t misfit_count = 0;
  for (size_t first = 0, end = 0; first < count; first = vi_max(end, first + 1)) {
    const double sign = copysign(1, errors[first]);
    for (end = first; end < count && sign * errors[end] > threshold;)
      end++;
    if (end - first < VI_MIN_OUTLIER_RUN)
      continue;
    const double onset = fmin(sign * errors[first], sign * errors[end - 1]);
    misfit_count += onset < VI_MAX_GRADUAL_ONSET * threshold ? end - first : 0;
  }
  const bool is_misfit = (double)misfit_count > VI_MAX_MISFIT_OUTLIER_FRACTION * (double)count;
  return is_misfit ? "its outliers are runs of misfit" : nullptr;
}

void vi_warn_of_selected_correlation(vi_solution *solution) {
  vi_append_warning(
      solution->pool, &solution->fit.warnings,
      "neighbouring residuals are correlated, and the error bars allow for that as noise; but a wrong kernel "
      "or a missing background leaves the same pattern, so look at the residuals");
}

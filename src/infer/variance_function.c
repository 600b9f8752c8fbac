/* Restricted maximum likelihood for a variance function (Smyth and Verbyla, 1999), with Student-t errors so
 * that outliers do not count as a change of scale. One pass reduces the residuals to a histogram of their log
 * magnitudes in each bin of rows. That gives each bin's log likelihood on a grid of log scales, called
 * levels, and the remaining cost does not depend on the number of rows. */
#include "infer/variance_function.h"

#include "base/matrix.h"
#include "base/policy.h"
#include "stats/distributions.h"

static constexpr int LEVEL_COUNT = 128;
static constexpr double LEVEL_STEP = 0.15;
static constexpr int KNEE_COUNT = 20;
static constexpr double MAX_LOG_MAGNITUDE_RANGE = 19;
static constexpr double TAIL_NU[] = {30, 4, 1};

/* The sd of the random walk of the log scale over all positions, and the expected number of its jumps. */
static constexpr double DRIFT_SD[] = {0.6, 2.5};
static constexpr double JUMP_COUNT = 0.5;

typedef double level_row[LEVEL_COUNT];

typedef struct {
  size_t bin_count;
  double bin_weight[VI_SCALE_BIN_COUNT];
  double log_magnitude[VI_SCALE_BIN_COUNT]; /* the mean in each bin */
  level_row histogram[VI_SCALE_BIN_COUNT];
  level_row log_likelihood[VI_SCALE_BIN_COUNT];
  level_row likelihood[VI_SCALE_BIN_COUNT]; /* over each bin's maximum */
  level_row filtered[VI_SCALE_BIN_COUNT];
} level_table;

static size_t count_position_bins(const vi_scale_sample *sample) {
  return vi_min(VI_SCALE_BIN_COUNT, sample->position_count);
}

static size_t get_position_bin(const vi_scale_sample *sample, size_t row) {
  return sample->position[row] * count_position_bins(sample) / sample->position_count;
}

static size_t clamp_index(double index, size_t count) {
  return (size_t)fmin(fmax(index, 0), (double)count - 1);
}

typedef struct {
  vi_scale_choice kind;
  size_t count;
  double lowest, width; /* of the bins of log magnitude */
  double total_weight, mean_log_error;
} row_bins;

static row_bins make_row_bins(const vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind) {
  double sums[2] = {}, highest = -INFINITY, lowest = INFINITY;
  for (size_t i = 0; i < sample->count; i++) {
    sums[0] += sample->weight[i];
    sums[1] += sample->weight[i] * sample->log_error[i];
    highest = fmax(highest, sample->log_magnitude[i]);
    lowest = fmin(lowest, sample->log_magnitude[i]);
  }
  vi_allreduce_sum(cx, sums, 2);
  highest = vi_allreduce_max(cx, highest);
  lowest = fmax(-vi_allreduce_max(cx, -lowest), highest - MAX_LOG_MAGNITUDE_RANGE);
  return (row_bins){.kind = kind,
                    .count = kind == VI_SCALE_SMOOTH ? count_position_bins(sample) : VI_SCALE_BIN_COUNT,
                    .lowest = lowest,
                    .width = fmax(highest - lowest, 1e-3) / VI_SCALE_BIN_COUNT,
                    .total_weight = sums[0],
                    .mean_log_error = sums[1] / sums[0]};
}

static size_t get_bin(const row_bins *bins, const vi_scale_sample *sample, size_t row) {
  if (bins->kind == VI_SCALE_SMOOTH)
    return get_position_bin(sample, row);
  return clamp_index((sample->log_magnitude[row] - bins->lowest) / bins->width, bins->count);
}

/* Enough rows make any variation significant, so their total weight is limited. */
static double compute_tempering(const row_bins *bins) {
  return fmin(VI_MAX_SCALE_SAMPLE_SIZE / bins->total_weight, 1);
}

/* A scan statistic: the largest z-score of the clipped log errors in a range of bins. A variance that follows
 * the fitted value can only raise them in a range that ends at the last bin. */
bool vi_may_scale_vary(const vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind) {
  const row_bins bins = make_row_bins(cx, sample, kind);
  if (!(bins.total_weight > 0))
    return false;
  struct {
    double weight[VI_SCALE_BIN_COUNT + 1], sum[VI_SCALE_BIN_COUNT + 1]; /* of the bins before each */
    double squares;
  } totals = {};
  for (size_t i = 0; i < sample->count; i++) {
    const double score = fmin(fmax(sample->log_error[i] - bins.mean_log_error, -0.3), 3);
    const size_t end = get_bin(&bins, sample, i) + 1;
    totals.weight[end] += sample->weight[i];
    totals.sum[end] += sample->weight[i] * score;
    totals.squares += sample->weight[i] * score * score;
  }
  vi_allreduce_sum(cx, (double *)&totals, sizeof totals / sizeof(double));
  for (size_t end = 1; end <= bins.count; end++) {
    totals.weight[end] += totals.weight[end - 1];
    totals.sum[end] += totals.sum[end - 1];
  }
  const double mean = totals.sum[bins.count] / bins.total_weight;
  const double variance = (totals.squares / bins.total_weight - mean * mean) / compute_tempering(&bins);
  const double threshold = kind == VI_SCALE_SMOOTH ? VI_SMOOTH_SCAN_Z_SCORE : VI_FITTED_SCAN_Z_SCORE;
  for (size_t end = kind == VI_SCALE_SMOOTH ? 1 : bins.count; end <= bins.count; end++)
    for (size_t first = 0; first < end; first++) {
      const double weight = totals.weight[end] - totals.weight[first];
      const double excess = totals.sum[end] - totals.sum[first] - weight * mean;
      const double excess_variance = variance * (weight * (1 - weight / bins.total_weight) + 0.1);
      if ((excess > 0 || kind == VI_SCALE_SMOOTH) &&
          excess * excess > threshold * threshold * excess_variance)
        return true;
    }
  return false;
}

static bool fill_histogram(const vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind,
                           level_table *table) {
  const row_bins bins = make_row_bins(cx, sample, kind);
  if (!(bins.total_weight > 0))
    return false;
  const double tempering = compute_tempering(&bins);
  table->bin_count = bins.count;
  for (size_t i = 0; i < sample->count; i++) {
    const double level = (sample->log_error[i] - bins.mean_log_error) / LEVEL_STEP + LEVEL_COUNT / 2.0;
    table->histogram[get_bin(&bins, sample, i)][clamp_index(level, LEVEL_COUNT)] +=
        tempering * sample->weight[i];
  }
  vi_allreduce_sum(cx, (double *)table->histogram, table->bin_count * LEVEL_COUNT);
  for (size_t bin = 0; bin < table->bin_count; bin++) {
    table->log_magnitude[bin] = bins.lowest + ((double)bin + 0.5) * bins.width;
    for (int level = 0; level < LEVEL_COUNT; level++)
      table->bin_weight[bin] += table->histogram[bin][level];
  }
  return true;
}

static void fill_log_likelihoods(double nu, level_table *table) {
  double kernel[2 * LEVEL_COUNT]; /* the log density of log |error|, by level less the error's level */
  const double constant = vi_log_gamma((nu + 1) / 2) - vi_log_gamma(nu / 2) - log(nu) / 2;
  for (int k = 0; k < 2 * LEVEL_COUNT; k++) {
    const double log_ratio = (LEVEL_COUNT - k) * LEVEL_STEP;
    kernel[k] = constant + log_ratio - (nu + 1) / 2 * log1p(exp(2 * log_ratio) / nu);
  }
  for (size_t bin = 0; bin < table->bin_count; bin++) {
    double *row = table->log_likelihood[bin];
    vi_fill_matrix(vi_as_column(row, LEVEL_COUNT), 0);
    for (int error = 0; error < LEVEL_COUNT; error++)
      for (int level = 0; table->histogram[bin][error] > 0 && level < LEVEL_COUNT; level++)
        row[level] += table->histogram[bin][error] * kernel[LEVEL_COUNT + level - error];
  }
}

typedef struct {
  double value, slope, curvature;
} level_jet;

/* The log likelihood of the levels `offset + shape[bin]`, by quadratic interpolation. */
static level_jet sum_log_likelihoods(const level_table *table, const double *shape, double offset) {
  level_jet sum = {};
  for (size_t bin = 0; bin < table->bin_count; bin++) {
    if (table->bin_weight[bin] == 0)
      continue;
    const double level = offset + shape[bin];
    const size_t node = 1 + clamp_index(level - 0.5, LEVEL_COUNT - 2);
    const double *values = &table->log_likelihood[bin][node];
    const double slope = (values[1] - values[-1]) / 2;
    const double curvature = values[1] - 2 * values[0] + values[-1];
    const double step = level - (double)node;
    sum.value += values[0] + step * (slope + step * curvature / 2);
    sum.slope += slope + step * curvature;
    sum.curvature += curvature;
  }
  return sum;
}

/* Maximises over a common offset of `shape`. The log likelihood is concave in it. */
static double maximise_over_offset(const level_table *table, const double *shape) {
  double total = 0;
  for (size_t bin = 0; bin < table->bin_count; bin++)
    total += table->bin_weight[bin];
  double offset = LEVEL_COUNT / 2.0 + 3 - vi_dot(table->bin_weight, shape, table->bin_count) / total;
  double maximum = -INFINITY, max_step = 6;
  for (int iteration = 0; iteration < 20; iteration++, max_step *= 0.9) {
    const level_jet jet = sum_log_likelihoods(table, shape, offset);
    const double step = jet.slope / fmax(-jet.curvature, fabs(jet.slope) / max_step + 1e-12);
    maximum = fmax(maximum, jet.value);
    if (step * jet.slope < 0.02)
      break;
    offset += step;
  }
  return maximum;
}

static double compute_fitted_log_scale(const vi_variance_function *function, double log_magnitude) {
  return log1p(exp(function->power * (log_magnitude - function->log_knee))) / 2;
}

/* Updates `best`, whose gain holds a log likelihood until the caller subtracts the constant scale's. */
static void search_knees(const level_table *table, vi_variance_function *best) {
  const double lowest = table->log_magnitude[0] - 1;
  const double range = table->log_magnitude[table->bin_count - 1] + 1 - lowest;
  for (int power = 1; power <= 2; power++)
    for (int knee = 0; knee < KNEE_COUNT; knee++) {
      vi_variance_function candidate = {
          .kind = VI_SCALE_FITTED, .power = power, .log_knee = lowest + range * knee / (KNEE_COUNT - 1)};
      double shape[VI_SCALE_BIN_COUNT] = {};
      for (size_t bin = 0; bin < table->bin_count; bin++)
        if (table->bin_weight[bin] > 0)
          shape[bin] = compute_fitted_log_scale(&candidate, table->log_magnitude[bin]) / LEVEL_STEP;
      candidate.gain = maximise_over_offset(table, shape) - VI_PARAMETER_PENALTY;
      if (candidate.gain > best->gain)
        *best = candidate;
    }
}

/* ---- A smooth scale: a hidden Markov model on the levels ---- */

typedef struct {
  double decay;            /* the ratio of the two-sided geometric distribution of a step */
  double jump_probability; /* to any level */
} level_transition;

static level_transition make_transition(size_t bin_count, double drift_sd) {
  const double variance = vi_square(drift_sd / LEVEL_STEP) / (double)bin_count;
  return (level_transition){.decay = (variance + 1 - sqrt(2 * variance + 1)) / variance,
                            .jump_probability = JUMP_COUNT / (double)bin_count};
}

/* The transition is symmetric, so this serves both passes. `probability` must sum to 1. */
static void apply_transition(level_transition transition, const double *probability, double *next) {
  const double factor = (1 - transition.jump_probability) * (1 - transition.decay) / (1 + transition.decay);
  double tail = 0;
  for (int level = 0; level < LEVEL_COUNT; level++) {
    tail = transition.decay * tail + probability[level];
    next[level] = factor * tail + transition.jump_probability / LEVEL_COUNT;
  }
  tail = 0;
  for (int level = LEVEL_COUNT - 1; level > 0; level--) {
    tail = transition.decay * (tail + probability[level]);
    next[level - 1] += factor * tail;
  }
}

/* Multiplies by `factor` and normalises. Returns the normaliser. */
static double condition_on(const double *factor, double *probability) {
  const double total = vi_dot(factor, probability, LEVEL_COUNT);
  for (int level = 0; level < LEVEL_COUNT; level++)
    probability[level] *= factor[level] / total;
  return total;
}

/* Fills the likelihoods, and returns the sum of the logs of their divisors. */
static double exponentiate_rows(level_table *table) {
  double sum = 0;
  for (size_t bin = 0; bin < table->bin_count; bin++) {
    const double *row = table->log_likelihood[bin];
    double maximum = -INFINITY;
    for (int level = 0; level < LEVEL_COUNT; level++)
      maximum = row[level] > maximum ? row[level] : maximum;
    for (int level = 0; level < LEVEL_COUNT; level++)
      table->likelihood[bin][level] = row[level] > maximum - 40 ? exp(row[level] - maximum) : 0;
    sum += maximum;
  }
  return sum;
}

/* The forward-backward algorithm. `path` receives each bin's posterior mean plus half an sd, because too
 * large a scale does less harm than too small a one. Returns the log evidence of the scaled likelihoods. */
static double smooth_levels(level_table *table, level_transition transition, double *path) {
  double log_evidence = 0;
  vi_fill_matrix(vi_as_column(table->filtered[0], LEVEL_COUNT), 1.0 / LEVEL_COUNT);
  for (size_t bin = 0; bin < table->bin_count; bin++) {
    if (bin > 0)
      apply_transition(transition, table->filtered[bin - 1], table->filtered[bin]);
    log_evidence += log(condition_on(table->likelihood[bin], table->filtered[bin]));
  }
  level_row message;
  vi_fill_matrix(vi_as_column(message, LEVEL_COUNT), 1);
  for (size_t bin = table->bin_count; bin-- > 0;) {
    double *posterior = table->filtered[bin];
    double mean = 0, mean_square = 0;
    condition_on(message, posterior);
    for (int level = 0; level < LEVEL_COUNT; level++) {
      mean += level * posterior[level];
      mean_square += level * level * posterior[level];
    }
    path[bin] = mean + sqrt(fmax(mean_square - mean * mean, 0)) / 2;
    condition_on(table->likelihood[bin], message);
    vi_copy_matrix(vi_as_column(message, LEVEL_COUNT), vi_as_column(posterior, LEVEL_COUNT));
    apply_transition(transition, posterior, message);
  }
  return log_evidence;
}

/* A morphological opening: it removes each rise of `path` that spans fewer than `width` bins. */
static void remove_bursts(const double *path, size_t count, size_t width, double *opened) {
  vi_fill_matrix(vi_as_column(opened, count), -INFINITY);
  for (size_t first = 0; first + width <= count; first++) {
    double minimum = INFINITY;
    for (size_t bin = first; bin < first + width; bin++)
      minimum = fmin(minimum, path[bin]);
    for (size_t bin = first; bin < first + width; bin++)
      opened[bin] = fmax(opened[bin], minimum);
  }
}

/* As search_knees. The evidence is multiplied by the ratio of the likelihood's maximum to its integral over a
 * common level, which is about the same for every model. */
static void search_paths(level_table *table, size_t position_count, vi_variance_function *best) {
  const double bin_count = (double)table->bin_count;
  const double burst_fraction = fmax(VI_MAX_BURST_ROWS / (double)position_count, VI_MAX_BURST_FRACTION);
  const size_t width = 1 + clamp_index(burst_fraction * bin_count, table->bin_count);
  const double log_divisor = exponentiate_rows(table);
  double total = 0;
  for (size_t bin = 0; bin < table->bin_count; bin++)
    total += table->bin_weight[bin];
  const double log_level_range = log(LEVEL_COUNT * LEVEL_STEP * sqrt(fmax(total, 1) / M_PI));
  for (size_t k = 0; k < VI_COUNT(DRIFT_SD); k++) {
    vi_variance_function candidate = {.kind = VI_SCALE_SMOOTH};
    double path[VI_SCALE_BIN_COUNT];
    const double log_evidence = smooth_levels(table, make_transition(table->bin_count, DRIFT_SD[k]), path);
    remove_bursts(path, table->bin_count, width, candidate.log_scale);
    const double burst_gain =
        maximise_over_offset(table, path) - maximise_over_offset(table, candidate.log_scale);
    candidate.gain = log_divisor + log_evidence + log_level_range - fmax(burst_gain, 0) - M_LN2;
    vi_scale_matrix(vi_as_column(candidate.log_scale, table->bin_count), LEVEL_STEP);
    if (candidate.gain > best->gain)
      *best = candidate;
  }
}

vi_status vi_fit_variance_function(vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind,
                                   vi_variance_function *function) {
  VI_SCRATCH(scratch);
  level_table *table = VI_NEW(&scratch, level_table, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  *function = (vi_variance_function){.kind = kind, .gain = -INFINITY};
  if (!fill_histogram(cx, sample, kind, table))
    return VI_OK;
  double constant_log_likelihood = -INFINITY;
  for (size_t k = 0; k < VI_COUNT(TAIL_NU); k++) {
    fill_log_likelihoods(TAIL_NU[k], table);
    constant_log_likelihood =
        fmax(constant_log_likelihood, maximise_over_offset(table, (double[VI_SCALE_BIN_COUNT]){}));
    if (kind == VI_SCALE_FITTED)
      search_knees(table, function);
    else
      search_paths(table, sample->position_count, function);
  }
  function->gain -= constant_log_likelihood;
  return VI_OK;
}

double vi_evaluate_log_scale(const vi_variance_function *function, const vi_scale_sample *sample,
                             size_t row) {
  return function->kind == VI_SCALE_FITTED ? compute_fitted_log_scale(function, sample->log_magnitude[row])
                                           : function->log_scale[get_position_bin(sample, row)];
}

/* Over-relaxed ADMM with residual balancing, for the blocks that are not smooth or have a restricted support.
 * Scale mixtures take majorisation-minimisation steps between its iterations. */
#include "infer/mode/admm.h"

static constexpr double RELAXATION = 1.6;
static constexpr int MAX_PROXIMAL_STEPS = 60;

/* A change of weights costs a factorisation, so it waits for this many iterations. */
static constexpr size_t REWEIGHTING_INTERVAL = 25;
static constexpr size_t MAX_MAJORISATION_COUNT = 500;

/* A block's weights are rescaled if its two residuals differ by more than this factor. */
static constexpr double MAX_IMBALANCE = 6;
static constexpr double MAX_WEIGHT_SCALE = 1e4;

typedef struct {
  double weight_scale; /* relative to the first weights */
  double primal, dual; /* rms residuals */
} block_progress;

void vi_majorise_block(const vi_parameters *parameters, const vi_mode_block *block, double *residual) {
  double zeros[VI_ROW_BATCH] = {};
  for (size_t first = 0; first < block->row_count; first += VI_ROW_BATCH)
    block->factor.ops->update_vb_sites(vi_select_batch(&block->factor, parameters, first, block->row_count),
                                       (vi_site_arrays){.precision = block->weights + first,
                                                        .shift = block->targets + first,
                                                        .residual = residual + first,
                                                        .variance = zeros});
  for (size_t i = 0; i < block->row_count; i++) {
    const double centre = block->weights[i] > 0 ? block->targets[i] / block->weights[i] : 0;
    block->targets[i] = (block->data ? block->data[i] : 0) - centre;
  }
}

/* Solves d log t / dr = weight (r - centre). The left side decreases, so any r and the fixed-point step from
 * it bracket the root. Secant steps alternate with that step's bisection. */
static double compute_proximal_residual(vi_factor_rows row, double weight, double centre, double start) {
  const vi_factor_ops *ops = row.factor->ops;
  vi_interval bracket = ops->get_support ? ops->get_support(row) : (vi_interval){-INFINITY, INFINITY};
  const double unit = 1 / sqrt(weight);
  double r = fmin(fmax(start, bracket.low + 1e-9 * unit), bracket.high - 1e-9 * unit);
  double previous = NAN, previous_step = NAN;
  for (int iteration = 0; iteration < MAX_PROXIMAL_STEPS; iteration++) {
    double gradient;
    ops->compute_gradient(row, &r, &gradient);
    const double step = centre + gradient / weight - r;
    bracket = step > 0 ? (vi_interval){r, fmin(bracket.high, r + step)}
                       : (vi_interval){fmax(bracket.low, r + step), r};
    if (!(bracket.high - bracket.low > 1e-8 * unit))
      break;
    const double secant = r - step * (r - previous) / (step - previous_step);
    previous = r;
    previous_step = step;
    r = secant > bracket.low && secant < bracket.high ? secant : (bracket.low + bracket.high) / 2;
  }
  return r;
}

static double compute_proximal_value(const vi_mode_problem *problem, const vi_mode_block *block, size_t i,
                                     double value) {
  if (block->kind == VI_BOUND_BLOCK)
    return fmin(fmax(value, block->low[i]), block->high[i]);
  if (block->kind == VI_ABSOLUTE_BLOCK)
    return copysign(fmax(fabs(value) - problem->parameters->values.lambda / block->weights[i], 0), value);
  const vi_factor_rows row = vi_select_row(&block->factor, problem->parameters, i);
  const double datum = block->data[i];
  return datum - compute_proximal_residual(row, block->weights[i], datum - value, datum - block->split[i]);
}

/* The target is the split value less the scaled dual variable. */
static void update_split(const vi_mode_problem *problem, const vi_mode_block *block, const double *values,
                         block_progress *progress) {
  double primal = 0, dual = 0;
  for (size_t i = 0; i < block->row_count; i++) {
    const double previous = block->split[i];
    const double point = RELAXATION * (values[i] - previous) + 2 * previous - block->targets[i];
    block->split[i] = compute_proximal_value(problem, block, i, point);
    block->targets[i] = 2 * block->split[i] - point;
    primal += block->weights[i] * vi_square(values[i] - block->split[i]);
    dual += block->weights[i] * vi_square(block->split[i] - previous);
  }
  progress->primal = sqrt(primal / progress->weight_scale / (double)block->row_count);
  progress->dual = sqrt(dual * progress->weight_scale / (double)block->row_count);
}

/* Returns true if the weights changed. */
static bool balance_residuals(const vi_mode_block *block, double tolerance, block_progress *progress) {
  const double imbalance = fmax(progress->primal, tolerance) / fmax(progress->dual, tolerance);
  if (imbalance < MAX_IMBALANCE && imbalance > 1 / MAX_IMBALANCE)
    return false;
  const double scale =
      fmin(fmax(progress->weight_scale * sqrt(imbalance), 1 / MAX_WEIGHT_SCALE), MAX_WEIGHT_SCALE);
  const double factor = scale / progress->weight_scale;
  progress->weight_scale = scale;
  for (size_t i = 0; i < block->row_count; i++) {
    block->weights[i] *= factor;
    block->targets[i] = block->split[i] + (block->targets[i] - block->split[i]) / factor;
  }
  return factor != 1;
}

/* The block's `split` holds the values at the previous step, and `progress` receives their rms change. */
static void update_majoriser(const vi_mode_problem *problem, const vi_mode_block *block, double *values,
                             block_progress *progress) {
  double change = 0;
  for (size_t i = 0; i < block->row_count; i++) {
    change += block->weights[i] * vi_square(values[i] - block->split[i]);
    block->split[i] = values[i];
    values[i] = block->data[i] - values[i];
  }
  progress->primal = sqrt(change / (double)block->row_count);
  vi_majorise_block(problem->parameters, block, values);
}

static vi_status update_weights(vi_context *cx, const vi_mode_problem *problem, double *values,
                                block_progress *progress) {
  bool has_changed = false;
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    const vi_mode_block *block = &problem->blocks[b];
    if (vi_is_split_block(block) && balance_residuals(block, problem->tolerance, &progress[b]))
      has_changed = true;
    if (block->kind != VI_MAJORISED_BLOCK)
      continue;
    VI_TRY(problem->apply(cx, problem, b, values));
    update_majoriser(problem, block, values, &progress[b]);
    has_changed = true;
  }
  return has_changed ? problem->set_weights(cx, problem) : VI_OK;
}

vi_status vi_find_posterior_mode(vi_context *cx, const vi_mode_problem *problem) {
  VI_SCRATCH(scratch);
  block_progress progress[VI_ROW_GROUPS];
  size_t max_row_count = 0, reweighting_count = 0;
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    const vi_mode_block *block = &problem->blocks[b];
    progress[b] = (block_progress){.weight_scale = 1, .primal = block->kind == VI_MAJORISED_BLOCK};
    max_row_count = vi_max(max_row_count, block->row_count);
  }
  double *values = vi_allocate_doubles(&scratch, max_row_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(problem->set_weights(cx, problem));
  for (size_t iteration = 1; iteration <= problem->max_iterations; iteration++) {
    VI_TRY(problem->solve(cx, problem));
    double split_error = 0, majoriser_error = 0;
    for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
      if (!vi_is_split_block(&problem->blocks[b])) {
        majoriser_error = fmax(majoriser_error, progress[b].primal);
        continue;
      }
      VI_TRY(problem->apply(cx, problem, b, values));
      update_split(problem, &problem->blocks[b], values, &progress[b]);
      split_error = fmax(split_error, fmax(progress[b].primal, progress[b].dual));
    }
    const bool is_split_converged = split_error < problem->tolerance;
    if (is_split_converged &&
        (majoriser_error < problem->tolerance || reweighting_count == MAX_MAJORISATION_COUNT))
      break;
    if ((is_split_converged || iteration % REWEIGHTING_INTERVAL == 0) &&
        reweighting_count < MAX_MAJORISATION_COUNT) {
      reweighting_count++;
      VI_TRY(update_weights(cx, problem, values, progress));
    }
  }
  return VI_OK;
}

/* Reproduces the table of Example 1 in B. Jin's slides "Linear Inversion via Variational Method" (2009), as
 * medians over 1000 noise realisations. It writes the data of the slides' figures to the current directory:
 * spread.csv (sigma, eta and the error for every realisation) and history.csv (the iterations for one
 * realisation). It fails if a median lambda differs from the published value by more than 10%. */
#include <math.h>
#include <stdlib.h>
#include <varinv/io.h>

static constexpr int SEED_COUNT = 1000;
static constexpr int LEVEL_COUNT = 3;
static constexpr int METHOD_COUNT = 4;
static constexpr int MAX_ITERATIONS = 200;
static constexpr double LAMBDA_TOLERANCE = 0.1;
enum { SIGMA, ETA, RELATIVE_ERROR, LAMBDA, QUANTITY_COUNT };

static const double NOISE_LEVELS[LEVEL_COUNT] = {0.01, 0.03, 0.05};
static const char *const METHODS[METHOD_COUNT] = {"mcmc", "vb", "vb-point", "map"};
static const double PUBLISHED_LAMBDA[LEVEL_COUNT][METHOD_COUNT] = {
    {0.0839, 0.0835, 0.173, NAN}, {0.0763, 0.0747, 0.174, NAN}, {0.0710, 0.0709, 0.176, NAN}};

static vi_error error;

static void exit_on_error(vi_status status) {
  if (status == VI_OK)
    return;
  fprintf(stderr, "%s\n", error.message);
  exit(1);
}

static vi_job *create_demo_job(vi_problem *problem, double noise_level, size_t seed) {
  vi_job *job;
  exit_on_error(vi_set(problem, "noise", "gaussian", &error));
  exit_on_error(vi_set(problem, "preset", "published", &error));
  exit_on_error(vi_set_number(problem, "noise-level", noise_level, &error));
  exit_on_error(vi_set_number(problem, "seed", (double)seed, &error));
  exit_on_error(vi_job_demo(problem, "cauchy", &job, &error));
  return job;
}

static vi_result *solve_with_method(vi_problem *problem, vi_job *job, const char *method) {
  exit_on_error(vi_set(problem, "method", method, &error));
  exit_on_error(vi_job_solve(job, &error));
  return vi_job_result(job, 0);
}

static double compute_relative_error(const vi_job *job) {
  const vi_array truth = vi_job_truth(job);
  const double *mean = vi_result_mean(vi_job_result(job, 0));
  double error_norm = 0, truth_norm = 0;
  for (size_t j = 0; j < truth.rows; j++) {
    error_norm = hypot(error_norm, mean[j] - truth.values[j]);
    truth_norm = hypot(truth_norm, truth.values[j]);
  }
  return error_norm / truth_norm;
}

static double get_posterior_mean(vi_result *result, const char *name) {
  vi_summary summary;
  exit_on_error(vi_result_summary(result, name, &summary, &error));
  return summary.mean;
}

static int compare_doubles(const void *first, const void *second) {
  const double a = *(const double *)first, b = *(const double *)second;
  return (a > b) - (a < b);
}

/* Sorts `values` in place. */
static double compute_median(double *values) {
  qsort(values, SEED_COUNT, sizeof *values, compare_doubles);
  return (values[SEED_COUNT / 2 - 1] + values[SEED_COUNT / 2]) / 2;
}

/* Prints the table's rows for one noise level. Returns true if they match the published values. */
static bool print_table_rows(size_t level_index, FILE *spread_file) {
  static double samples[METHOD_COUNT][QUANTITY_COUNT][SEED_COUNT];
  const double noise_level = NOISE_LEVELS[level_index];
  for (size_t seed = 0; seed < SEED_COUNT; seed++) {
    vi_problem *problem = vi_problem_create();
    vi_job *job = create_demo_job(problem, noise_level, seed);
    for (size_t method = 0; method < METHOD_COUNT; method++) {
      vi_result *result = solve_with_method(problem, job, METHODS[method]);
      const double values[QUANTITY_COUNT] = {[SIGMA] = get_posterior_mean(result, "sigma"),
                                             [ETA] = get_posterior_mean(result, "eta"),
                                             [RELATIVE_ERROR] = compute_relative_error(job),
                                             [LAMBDA] = get_posterior_mean(result, "lambda")};
      fprintf(spread_file, "%g,%zu,%s,%g,%g,%g\n", noise_level, seed, METHODS[method], values[SIGMA],
              values[ETA], values[RELATIVE_ERROR]);
      for (size_t k = 0; k < QUANTITY_COUNT; k++)
        samples[method][k][seed] = values[k];
    }
    vi_job_free(job);
    vi_problem_free(problem);
  }
  bool matches = true;
  for (size_t method = 0; method < METHOD_COUNT; method++) {
    double medians[QUANTITY_COUNT];
    for (size_t k = 0; k < QUANTITY_COUNT; k++)
      medians[k] = compute_median(samples[method][k]);
    printf("| %g%% | %s | %.3g | %.2e | %.4f | %.3g | ", 100 * noise_level, METHODS[method], medians[SIGMA],
           medians[ETA], medians[RELATIVE_ERROR], medians[LAMBDA]);
    const double published = PUBLISHED_LAMBDA[level_index][method];
    if (!isnan(published)) {
      printf("%g ", published);
      matches = matches && fabs(medians[LAMBDA] / published - 1) <= LAMBDA_TOLERANCE;
    }
    puts("|");
  }
  return matches;
}

/* The history has no errors, so this solves again with each iteration limit in turn. */
static void write_history(const char *method, FILE *history_file) {
  vi_problem *problem = vi_problem_create();
  vi_job *job = create_demo_job(problem, 0.03, 1);
  exit_on_error(vi_set(problem, "start-eta", "1e-6", &error));
  exit_on_error(vi_set(problem, "tol", "1e-6", &error));
  bool converged = false;
  for (size_t limit = 1; !converged && limit < MAX_ITERATIONS; limit++) {
    exit_on_error(vi_set_number(problem, "max-iter", (double)limit, &error));
    vi_result *result = solve_with_method(problem, job, method);
    const vi_sweep *sweeps;
    const size_t sweep_count = vi_result_history(result, &sweeps);
    fprintf(history_file, "%s,%zu,%g,%g,%g,%.12g\n", method, limit, get_posterior_mean(result, "sigma"),
            get_posterior_mean(result, "eta"), compute_relative_error(job),
            sweeps[sweep_count - 1].objective);
    converged = vi_result_info(result)->converged;
  }
  vi_job_free(job);
  vi_problem_free(problem);
}

static FILE *create_csv(const char *path, const char *header) {
  FILE *file = fopen(path, "w");
  if (!file || fputs(header, file) < 0) {
    perror(path);
    exit(1);
  }
  return file;
}

int main() {
  FILE *spread_file = create_csv("spread.csv", "noise_level,seed,method,sigma,eta,error\n");
  FILE *history_file = create_csv("history.csv", "method,sweep,sigma,eta,error,objective\n");
  bool succeeded = true;
  puts("| Noise | Method | sigma | eta | Error | lambda | Published lambda |\n|---|---|---|---|---|---|---|");
  for (size_t level_index = 0; level_index < LEVEL_COUNT; level_index++)
    succeeded &= print_table_rows(level_index, spread_file);
  for (size_t method = 1; method < METHOD_COUNT; method++) /* mcmc has no iteration history. */
    write_history(METHODS[method], history_file);
  succeeded &= fclose(spread_file) == 0;
  succeeded &= fclose(history_file) == 0;
  return succeeded ? 0 : 1;
}

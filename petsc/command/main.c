/* varinv-mpi: `varinv solve` on PETSc's binary files. The arguments after -- are PETSc's own options. */
#include "../../cli/arguments.h"
#include "../../cli/progress.h"
#include "../collective_error.h"
#include "describe.h"
#include "files.h"

#include <string.h>
#include <strings.h>

enum { MATRIX, PRIOR, SHAPE, SIGMA };

static const command SOLVE = {
    "solve", "solve DATA --matrix FILE [--prior FILE | --shape 64x64] [OPTIONS] [-- PETSC OPTIONS]",
    .scope = VI_FOR_SOLVE, .local_options = {[MATRIX] = "matrix", "prior", "shape", "sigma"}};

static vi_status build_differences(const char *text, vi_petsc_inputs *inputs, vi_error *error) {
  size_t shape[VI_MAX_AXES], axes = 0;
  PetscInt cols = 0;
  char *end = "";
  MatGetSize(inputs->H, nullptr, &cols);
  shape[0] = (size_t)cols;
  for (const char *cursor = text; cursor && axes < VI_MAX_AXES;
       cursor = *end == 'x' || *end == 'X' ? end + 1 : nullptr)
    shape[axes++] = strtoul(cursor, &end, 10);
  return *end ? report_usage_error(error, "--shape takes up to three extents, as in 64x64, not '%s'", text)
              : vi_petsc_differences(inputs->H, text ? axes : 1, shape, &inputs->L, error);
}

static vi_status load_prior(const arguments *parsed, vi_problem *problem, vi_petsc_inputs *inputs,
                            vi_error *error) {
  static const char *const NAMES[] = {"identity", "sparse", "diff2", "tv", "none"};
  const char *prior = parsed->local_values[PRIOR], *shape = parsed->local_values[SHAPE];
  if (prior ? strcasecmp(prior, "diff1") == 0 : shape != nullptr)
    return build_differences(shape, inputs, error);
  for (size_t k = 0; prior && k < sizeof NAMES / sizeof *NAMES; k++)
    if (strcasecmp(prior, NAMES[k]) == 0)
      return vi_set(problem, "prior", prior, error);
  return prior ? load_matrix(prior, &inputs->L, error) : VI_OK;
}

static vi_status load_inputs(const arguments *parsed, vi_problem *problem, vi_petsc_inputs *inputs,
                             vi_error *error) {
  const char *sigma = parsed->local_values[SIGMA];
  char *end = "";
  VI_TRY(load_vector(*parsed->operands, &inputs->d, error));
  VI_TRY(load_matrix(parsed->local_values[MATRIX], &inputs->H, error));
  if (sigma)
    strtod(sigma, &end);
  VI_TRY(*end ? load_vector(sigma, &inputs->sigmas, error) : vi_set(problem, "sigma", sigma, error));
  return load_prior(parsed, problem, inputs, error);
}

static vi_status write_outputs(const arguments *parsed, const vi_petsc_result *result, vi_error *error) {
  const char *input_paths[] = {*parsed->operands, parsed->local_values[MATRIX],
                               parsed->local_values[PRIOR] ? parsed->local_values[PRIOR] : "",
                               parsed->local_values[SIGMA], nullptr};
  double outlier_count = 0;
  VecSum(result->outliers, &outlier_count);
  char *json = format_json(result, outlier_count);
  vi_status status = vi_petsc_agree(
      PETSC_COMM_WORLD, json ? VI_OK : vi_set_petsc_error(error, VI_ERROR_MEMORY, "out of memory"), error);
  if (parsed->output_directory)
    survive_closed_pipe();
  if (status == VI_OK && json && parsed->json)
    puts(json);
  else if (status == VI_OK)
    print_summary(result, outlier_count);
  if (status == VI_OK && parsed->output_directory)
    status = save_result(parsed->output_directory, result, json, input_paths, error);
  free(json);
  return status;
}

static vi_status run_solve(const arguments *parsed, vi_problem *problem, bool *converged, vi_error *error) {
  vi_petsc_inputs inputs = {};
  vi_petsc_result result = {};
  if (parsed->operands && parsed->operands[1])
    return report_usage_error(error, "'%s' follows '%s', but the command takes only one data file",
                              parsed->operands[1], parsed->operands[0]);
  if (!parsed->operands || !parsed->local_values[MATRIX] || parsed->csv)
    return report_usage_error(error,
                              parsed->csv ? "no rank holds the whole table for --csv; use --out"
                                          : "name the files: varinv-mpi %s",
                              SOLVE.usage);
  if (PetscGlobalRank == 0)
    enable_progress(problem);
  vi_status status = load_inputs(parsed, problem, &inputs, error);
  if (status == VI_OK)
    status = vi_petsc_solve(problem, inputs, &result, error);
  clear_progress();
  *converged = result.info.converged;
  if (status == VI_OK)
    status = write_outputs(parsed, &result, error);
  vi_petsc_result_free(&result);
  MatDestroy(&inputs.H);
  MatDestroy(&inputs.L);
  VecDestroy(&inputs.d);
  VecDestroy(&inputs.sigmas);
  return status;
}

static int run_command(int argc, const char **argv) {
  vi_problem *problem = vi_problem_create();
  vi_error error = {VI_ERROR_MEMORY, "out of memory"};
  arguments parsed = {};
  bool converged = true;
  vi_status status = error.status;
  if (argc < 2 || strcmp(argv[1], "solve") != 0)
    status = report_usage_error(&error, "the command is: mpirun -n 4 varinv-mpi %s", SOLVE.usage);
  else if (problem)
    status = parse_arguments(&SOLVE, false, argc - 1, argv + 1, problem, &parsed, &error);
  status = vi_petsc_agree(PETSC_COMM_WORLD, status, &error);
  if (status == VI_OK && !parsed.help)
    status = run_solve(&parsed, problem, &converged, &error);
  free_arguments(&parsed);
  vi_problem_free(problem);
  if (status != VI_OK && PetscGlobalRank == 0)
    fprintf(stderr, "varinv-mpi: %s\n", error.message);
  return get_exit_status(status, converged);
}

int main(int argc, char **argv) {
  int varinv_argc = 1;
  while (varinv_argc < argc && strcmp(argv[varinv_argc], "--") != 0)
    varinv_argc++;
  int petsc_argc = argc - varinv_argc;
  char **petsc_argv = argv + varinv_argc;
  if (petsc_argc > 0 ? PetscInitialize(&petsc_argc, &petsc_argv, nullptr, nullptr)
                     : PetscInitializeNoArguments())
    return EXIT_FAILED;
  PetscPopSignalHandler();
  if (PetscGlobalRank != 0 && !freopen("/dev/null", "w", stdout))
    return EXIT_FAILED;
  const int status = run_command(varinv_argc, (const char **)argv);
  fflush(stdout);
  return PetscFinalize() ? EXIT_FAILED : status;
}

#include "arguments.h"
#include "progress.h"

#include <string.h>

static const command COMMANDS[] = {
    {"solve", "solve DATA ... (--matrix FILE | --kernel NAME | --psf FILE) [OPTIONS]",
     "Solve d = Hx + noise for x, with error bars.", VI_FOR_SOLVE},
    {"fit", "fit DATA ... --model 'Y ~ FORMULA' --start NAME=VALUE,... [OPTIONS]",
     "Fit a nonlinear formula to a table.", VI_FOR_FIT},
    {"demo", "demo [NAME] [OPTIONS]", "Solve a built-in problem; --list names them.", VI_FOR_DEMO},
    {"diagnose", "diagnose DRAWS.csv ... [OPTIONS]", "Test anyone's chains for convergence, a file for each.",
     VI_FOR_DIAGNOSE},
};
static const command *const COMMANDS_END = COMMANDS + sizeof COMMANDS / sizeof *COMMANDS;

/* A prefix of a command, which runs a study of its problem instead of one solve. */
typedef struct {
  const char *name, *usage, *help;
  vi_status (*run)(vi_job *job, const arguments *parsed, vi_error *error);
} study;

static vi_status run_comparison(vi_job *job, const arguments *parsed, vi_error *error) {
  return vi_job_compare(job, (vi_rivals){parsed->candidates[0], parsed->candidates[1], parsed->candidates[2]},
                        error);
}

static vi_status run_sensitivity(vi_job *job, const arguments *, vi_error *error) {
  return vi_job_sensitivity(job, error);
}

static const study STUDIES[] = {
    {"compare",
     "compare solve|fit|demo ... [--noise gaussian,t] [--prior diff1,diff2] [--correlation none,ar1]",
     "Rank models by WAIC, PSIS-LOO and the evidence.", run_comparison},
    {"sensitivity", "sensitivity solve|fit|demo ...",
     "See how far the answer moves with nu, skewness, the hyperpriors and the grid.", run_sensitivity},
};
static const study *const STUDIES_END = STUDIES + sizeof STUDIES / sizeof *STUDIES;

static void print_usage(FILE *stream) {
  fputs("varinv solves ill-posed problems, with error bars and no parameter to tune.\n\n", stream);
  for (const command *c = COMMANDS; c < COMMANDS_END; c++)
    fprintf(stream, "  varinv %s\n      %s\n", c->usage, c->help);
  for (const study *s = STUDIES; s < STUDIES_END; s++)
    fprintf(stream, "  varinv %s\n      %s\n", s->usage, s->help);
  fputs("\n'varinv COMMAND --help' lists a command's options, and 'varinv --version' gives the version.\n",
        stream);
}

static void list_demos() {
  const char *name, *description;
  for (size_t k = 0; (name = vi_demo_at(k, &description)); k++)
    printf("%-18s%s\n", name, description);
}

static vi_status load_job(const command *selected, const arguments *parsed, vi_problem *problem, vi_job **job,
                          vi_error *error) {
  if (selected->scope == VI_FOR_DEMO)
    return vi_job_demo(problem, parsed->operands ? *parsed->operands : vi_demo_at(0, nullptr), job, error);
  if (!parsed->operands)
    return report_usage_error(error, "name a data file: varinv %s", selected->usage);
  return selected->scope == VI_FOR_DIAGNOSE ? vi_job_diagnose(problem, parsed->operands, job, error)
                                            : vi_job_read_files(problem, parsed->operands, job, error);
}

static vi_print_format get_print_format(const arguments *parsed) {
  if (parsed->json)
    return VI_PRINT_JSON;
  return parsed->csv ? VI_PRINT_TABLE : VI_PRINT_SUMMARY;
}

static vi_status print_result(vi_job *job, const arguments *parsed, vi_error *error) {
  vi_status status = vi_job_print(job, get_print_format(parsed), stdout, error);
  if (status == VI_OK && parsed->csv)
    status = vi_job_print(job, VI_PRINT_WARNINGS, stderr, error);
  return status;
}

static vi_status save_files(vi_job *job, const arguments *parsed, const char *const *argv, vi_error *error) {
  vi_status status = VI_OK;
  defer_interrupts();
  if (parsed->export_directory)
    status = vi_job_export(job, parsed->export_directory, error);
  if (status == VI_OK && parsed->output_directory)
    status = vi_job_save(job, parsed->output_directory, argv, error);
  clear_progress();
  return status;
}

static void print_output_paths(const vi_job *job, const char *directory) {
  const bool has_solution = vi_job_result(job, 0);
  if (has_solution && directory)
    printf("The solution is in %s/solution.csv.\n", directory);
  else if (has_solution)
    puts("--out DIR saves the solution and a report, and --csv or --json prints it.");
  if (directory)
    printf("The report is %s/report.html\n", directory);
}

/* Printing and saving are each attempted even if the other fails, so that the result is not lost. A reader
 * that closes the pipe early, as `head` does, is no failure. */
static vi_status write_outputs(vi_job *job, const arguments *parsed, const char *const *argv,
                               vi_error *error) {
  if (parsed->output_directory || parsed->export_directory)
    survive_closed_pipe();
  vi_status print_status = print_result(job, parsed, error);
  if (was_pipe_closed())
    print_status = VI_OK;
  else if (print_status != VI_OK && print_status != VI_ERROR_SYSTEM)
    return print_status;
  const vi_status save_status = save_files(job, parsed, argv, error);
  const vi_status status = save_status != VI_OK ? save_status : print_status;
  if (status == VI_OK && get_print_format(parsed) == VI_PRINT_SUMMARY)
    print_output_paths(job, parsed->output_directory);
  return status;
}

typedef struct {
  const study *study; /* or nullptr */
  const command *command;
  const char **argv;
} request;

static vi_status run_job(request invocation, const arguments *parsed, vi_problem *problem, bool *converged,
                         vi_error *error) {
  vi_job *job = nullptr;
  enable_progress(problem);
  vi_status status = load_job(invocation.command, parsed, problem, &job, error);
  if (status == VI_OK && invocation.command->scope != VI_FOR_DIAGNOSE)
    status = invocation.study ? invocation.study->run(job, parsed, error) : vi_job_solve(job, error);
  clear_progress();
  if (status == VI_OK) {
    *converged = vi_job_converged(job);
    status = write_outputs(job, parsed, invocation.argv, error);
  }
  vi_job_free(job);
  return status;
}

static int run_command(request invocation, int argc) {
  const int word_count = invocation.study ? 2 : 1;
  vi_problem *problem = vi_problem_create();
  vi_error error = {VI_ERROR_MEMORY, "out of memory"};
  arguments parsed = {};
  bool converged = true;
  vi_status status =
      problem
          ? parse_arguments(invocation.command, invocation.study && invocation.study->run == run_comparison,
                            argc - word_count, invocation.argv + word_count, problem, &parsed, &error)
          : error.status;
  if (status == VI_OK && parsed.list)
    list_demos();
  else if (status == VI_OK && !parsed.help)
    status = run_job(invocation, &parsed, problem, &converged, &error);
  free_arguments(&parsed);
  vi_problem_free(problem);
  if (status != VI_OK)
    fprintf(stderr, "varinv: %s\n", error.message);
  return get_exit_status(status, converged);
}

int main(int argc, const char **argv) {
  request invocation = {.argv = argv};
  for (const study *s = STUDIES; argc > 1 && s < STUDIES_END; s++)
    invocation.study = strcmp(argv[1], s->name) == 0 ? s : invocation.study;
  const int command_index = invocation.study ? 2 : 1;
  const char *word = argc > command_index ? argv[command_index] : "";
  for (invocation.command = COMMANDS; invocation.command < COMMANDS_END; invocation.command++)
    if (strcmp(word, invocation.command->name) == 0 &&
        !(invocation.study && invocation.command->scope == VI_FOR_DIAGNOSE))
      return run_command(invocation, argc);
  if (strcmp(word, "--version") == 0) {
    printf("varinv %s\n", vi_version());
    return EXIT_OK;
  }
  const bool is_help_request =
      strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
  if (invocation.study && !is_help_request)
    fprintf(stderr, "varinv: %s goes before a command that solves a problem\n\n", invocation.study->name);
  else if (*word && !is_help_request)
    fprintf(stderr, "varinv: there is no command '%s'\n\n", word);
  print_usage(is_help_request ? stdout : stderr);
  return is_help_request ? EXIT_OK : EXIT_BAD_INPUT;
}

/* Parses the command line. The library's options are set directly on the problem. */
#ifndef VI_CLI_ARGUMENTS_H
#define VI_CLI_ARGUMENTS_H

#include <varinv/io.h>

enum { EXIT_OK, EXIT_FAILED, EXIT_BAD_INPUT, EXIT_NOT_CONVERGED };
constexpr int CANDIDATE_LIST_COUNT = 3;
constexpr int MAX_LOCAL_OPTIONS = 4;

typedef struct {
  const char *name, *usage, *help;
  vi_option_scope scope;
  const char *local_options[MAX_LOCAL_OPTIONS]; /* options that the command reads itself */
} command;

/* The strings are owned, and nullptr where not given. */
typedef struct {
  const char **operands; /* ends with nullptr */
  char *output_directory, *export_directory;
  char *candidates[CANDIDATE_LIST_COUNT]; /* the noises, priors and correlations to compare */
  char *local_values[MAX_LOCAL_OPTIONS];
  int json, csv, list, help;
} arguments;

/* `argv` starts at the command's name. With `allows_lists`, --noise, --prior and --correlation may list
 * candidates. */
vi_status parse_arguments(const command *selected, bool allows_lists, int argc, const char **argv,
                          vi_problem *problem, arguments *parsed, vi_error *error);
void free_arguments(arguments *parsed);

int get_exit_status(vi_status status, bool converged);

[[gnu::format(printf, 2, 3)]] vi_status report_usage_error(vi_error *error, const char *format, ...);

#endif

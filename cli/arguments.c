#include "arguments.h"

#include <popt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static constexpr int MAX_OPTION_COUNT = 128;
static constexpr int MAX_HELP_SIZE = 256;

vi_status report_usage_error(vi_error *error, const char *format, ...) {
  va_list format_arguments;
  va_start(format_arguments, format);
  vsnprintf(error->message, sizeof error->message, format, format_arguments);
  va_end(format_arguments);
  error->status = VI_ERROR_INPUT;
  return VI_ERROR_INPUT;
}

int get_exit_status(vi_status status, bool converged) {
  if (status == VI_OK)
    return converged ? EXIT_OK : EXIT_NOT_CONVERGED;
  return status == VI_ERROR_INPUT || status == VI_ERROR_TOO_LARGE ? EXIT_BAD_INPUT : EXIT_FAILED;
}

typedef struct {
  struct poptOption rows[MAX_OPTION_COUNT];
  char help[MAX_OPTION_COUNT][MAX_HELP_SIZE];
} option_table;

/* popt returns a library option's index plus one. */
static void fill_option_table(vi_option_scope scope, arguments *parsed, option_table *table) {
  const struct poptOption command_options[] = {
      {"list", 0, POPT_ARG_NONE, &parsed->list, 0, "List the demos.", nullptr},
      {"export", 0, POPT_ARG_STRING, &parsed->export_directory, 0,
       "Write the demo's matrix or psf, d.csv and truth.csv.", "DIR"},
      {"out", 0, POPT_ARG_STRING, &parsed->output_directory, 0,
       "Save the report, its figures, summary.json, the tables, the arrays and any draws.", "DIR"},
      {"json", 0, POPT_ARG_NONE, &parsed->json, 0, "Print the whole result as JSON, and nothing else.",
       nullptr},
      {"csv", 0, POPT_ARG_NONE, &parsed->csv, 0, "Print the main table as CSV, and nothing else.", nullptr},
      {"help", 'h', POPT_ARG_NONE, &parsed->help, 0, "Show this help.", nullptr},
      POPT_TABLEEND};
  size_t count = 0;
  const vi_option_info *option;
  for (int index = 0; (option = vi_option_at((size_t)index)); index++) {
    if (!(option->scope & scope))
      continue;
    snprintf(table->help[count], MAX_HELP_SIZE, option->fallback ? "%s Default: %s." : "%s", option->help,
             option->fallback);
    table->rows[count] = (struct poptOption){.longName = option->name,
                                             .argInfo = option->argument ? POPT_ARG_STRING : POPT_ARG_NONE,
                                             .val = index + 1,
                                             .descrip = table->help[count],
                                             .argDescrip = option->argument};
    count++;
  }
  /* The first two are for demos only. */
  const size_t first_index = scope == VI_FOR_DEMO ? 0 : 2;
  memcpy(table->rows + count, command_options + first_index,
         sizeof command_options - first_index * sizeof *command_options);
}

/* The field for a value that is not passed to the library: a list of candidates to compare, or an option that
 * the command reads itself. nullptr for any other. */
static char **find_destination(const command *selected, bool allows_lists, const char *name,
                               const char *value, arguments *parsed) {
  static const char *const CANDIDATE_OPTIONS[CANDIDATE_LIST_COUNT] = {"noise", "prior", "correlation"};
  for (int k = 0; allows_lists && k < CANDIDATE_LIST_COUNT; k++)
    if (strcmp(name, CANDIDATE_OPTIONS[k]) == 0 && value && strchr(value, ','))
      return &parsed->candidates[k];
  for (int k = 0; k < MAX_LOCAL_OPTIONS && selected->local_options[k]; k++)
    if (strcmp(name, selected->local_options[k]) == 0)
      return &parsed->local_values[k];
  return nullptr;
}

static vi_status read_options(poptContext parser, const command *selected, bool allows_lists,
                              vi_problem *problem, arguments *parsed, vi_error *error) {
  int code;
  while ((code = poptGetNextOpt(parser)) > 0) {
    const vi_option_info *option = vi_option_at((size_t)code - 1);
    char *value = poptGetOptArg(parser);
    char **destination = find_destination(selected, allows_lists, option->name, value, parsed);
    if (destination) {
      free(*destination);
      *destination = value;
      continue;
    }
    const vi_status status = vi_set(problem, option->name, option->argument ? value : "true", error);
    free(value);
    if (status != VI_OK)
      return status;
  }
  if (code < -1)
    return report_usage_error(error, "%s: %s; --help lists the options", poptBadOption(parser, 0),
                              poptStrerror(code));
  return VI_OK;
}

static vi_status read_operands(poptContext parser, const command *selected, arguments *parsed,
                               vi_error *error) {
  const char **operands = poptGetArgs(parser);
  int count = 0;
  while (operands && operands[count])
    count++;
  if (count > 1 && selected->scope == VI_FOR_DEMO)
    return report_usage_error(error, "'%s' follows '%s', but the command takes only one", operands[1],
                              operands[0]);
  if (count > 0 && poptDupArgv(count, operands, nullptr, &parsed->operands) != 0)
    return report_usage_error(error, "out of memory");
  return VI_OK;
}

/* popt's own layout leaves the text a narrow column beside the longest list of choices. */
static void print_help(const command *selected, const struct poptOption *rows) {
  printf("Usage: varinv %s\n\n", selected->usage);
  for (; rows->longName; rows++)
    printf("  --%s%s%s\n      %s\n", rows->longName, rows->argDescrip ? "=" : "",
           rows->argDescrip ? rows->argDescrip : "", rows->descrip);
}

vi_status parse_arguments(const command *selected, bool allows_lists, int argc, const char **argv,
                          vi_problem *problem, arguments *parsed, vi_error *error) {
  option_table table;
  fill_option_table(selected->scope, parsed, &table);
  poptContext parser = poptGetContext(nullptr, argc, argv, table.rows, POPT_CONTEXT_NO_EXEC);
  if (!parser)
    return report_usage_error(error, "out of memory");
  vi_status status = read_options(parser, selected, allows_lists, problem, parsed, error);
  if (status == VI_OK && parsed->json && parsed->csv)
    status = report_usage_error(error, "give --json or --csv, not both");
  if (status == VI_OK)
    status = read_operands(parser, selected, parsed, error);
  if (status == VI_OK && parsed->help)
    print_help(selected, table.rows);
  poptFreeContext(parser);
  return status;
}

void free_arguments(arguments *parsed) {
  free(parsed->operands);
  for (int list = 0; list < CANDIDATE_LIST_COUNT; list++)
    free(parsed->candidates[list]);
  for (int k = 0; k < MAX_LOCAL_OPTIONS; k++)
    free(parsed->local_values[k]);
  free(parsed->output_directory);
  free(parsed->export_directory);
}

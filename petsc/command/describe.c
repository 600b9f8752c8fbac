#include "describe.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

static void print_lines(const char *prefix, const char *text) {
  for (size_t length; *text; text += length + (text[length] != '\0'))
    printf("%s%.*s\n", prefix, (int)(length = strcspn(text, "\n")), text);
}

void print_summary(const vi_petsc_result *result, double outlier_count) {
  const vi_summary hypers[] = {result->sigma, result->lambda, result->eta, result->nu, result->alpha};
  printf("Model    %zu data, %zu unknowns; prior %s; on %d %s\n", result->info.data_count,
         result->info.unknown_count, result->info.prior, PetscGlobalSize,
         PetscGlobalSize == 1 ? "rank" : "ranks");
  printf("Method   %s with %s noise%s\n", result->info.method, result->info.noise,
         result->info.converged ? "" : "; not converged");
  print_lines("Choice   ", result->reasons);
  printf("Fit      %.1f degrees of freedom; %.0f outliers\n\n", result->info.dof, outlier_count);
  for (const vi_summary *s = hypers; s < hypers + sizeof hypers / sizeof *hypers; s++)
    if (s->name)
      printf(s->sd > 0 ? "  %-8s %12.6g +- %.3g\n" : "  %-8s %12.6g\n", s->name, s->mean, s->sd);
  print_lines("Warning  ", result->warnings);
}

static json_t *build_number(double value) { return isfinite(value) ? json_real(value) : json_null(); }

static json_t *build_line_list(const char *text) {
  json_t *list = json_array();
  for (size_t length; *text; text += length + (text[length] != '\0'))
    json_array_append_new(list, json_stringn(text, length = strcspn(text, "\n")));
  return list;
}

char *format_json(const vi_petsc_result *result, double outlier_count) {
  const vi_summary hypers[] = {result->sigma, result->lambda, result->eta, result->nu, result->alpha};
  const vi_info *info = &result->info;
  json_t *hyper = json_object();
  for (const vi_summary *s = hypers; s < hypers + sizeof hypers / sizeof *hypers; s++)
    if (s->name)
      json_object_set_new(hyper, s->name,
                          json_pack("{so so so so so}", "mean", build_number(s->mean), "sd",
                                    build_number(s->sd), "lower", build_number(s->lower), "median",
                                    build_number(s->median), "upper", build_number(s->upper)));
  json_t *object =
      json_pack("{si ss ss ss ss ss sb sI sf so so so so so sI}", "format", 1, "version", vi_version(),
                "method", info->method, "noise", info->noise, "prior", info->prior, "engine", info->engine,
                "converged", info->converged, "iterations", (json_int_t)info->iterations, "level",
                info->level, "warnings", build_line_list(result->warnings), "reasons",
                build_line_list(result->reasons), "hyper", hyper, "dof", build_number(info->dof), "sd_error",
                build_number(info->sd_error), "outlier_count", (json_int_t)outlier_count);
  char *text = json_dumps(object, 0);
  json_decref(object);
  return text;
}

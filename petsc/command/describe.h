/* The printed summary and the JSON of a result. */
#ifndef VI_PETSC_COMMAND_DESCRIBE_H
#define VI_PETSC_COMMAND_DESCRIBE_H

#include <varinv/petsc.h>

void print_summary(const vi_petsc_result *result, double outlier_count);

/* The caller frees the text. Returns nullptr if allocation fails. */
char *format_json(const vi_petsc_result *result, double outlier_count);

#endif

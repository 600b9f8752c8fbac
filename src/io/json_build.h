/* Builds JSON with jansson. Each function takes ownership of its JSON arguments, accepts nullptr for them,
 * and returns nullptr if any allocation failed. */
#ifndef VI_IO_JSON_BUILD_H
#define VI_IO_JSON_BUILD_H

#include "io/write.h"
#include <jansson.h>

json_t *vi_build_json_number(double value);
json_t *vi_build_json_numbers(const double *values, size_t count); /* borrows `values` */
json_t *vi_build_json_string(const char *bytes);
json_t *vi_build_json_strings(const char *const *items, size_t count);
json_t *vi_append_json_item(json_t *list, json_t *item);

/* The key may be a user's text. */
json_t *vi_set_json_member(json_t *object, const char *key, json_t *value);

/* Writes the object that `describe` returns for each index, inside an array if `is_list`. Each object gains
 * the format version, and in a saved file the provenance. */
typedef json_t *vi_json_builder(const vi_output *output, size_t index);
vi_status vi_write_json_objects(vi_context *cx, const vi_output *output, vi_json_builder *describe,
                                size_t count, bool is_list, FILE *stream);

vi_json_builder vi_build_result_json;
json_t *vi_build_discrepancy_json(const vi_gaps *gaps);
json_t *vi_build_chains_json(const vi_chain_report *chains);

#endif

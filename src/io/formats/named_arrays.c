/* Selects one array from a file that holds several by name. */
#include "io/formats/format.h"

#include "base/text.h"
#include <string.h>

static constexpr size_t MAX_LISTED_NAMES = 12;

vi_status vi_choose_array(vi_context *cx, const char *const *names, size_t count, const char *block,
                          vi_table *table, size_t *index) {
  if (count == 0)
    return VI_INPUT_ERROR(cx, "it holds no arrays");
  *index = block ? vi_find_name(names, count, block) : 0;
  if (block ? *index < count : count == 1) {
    table->block = *index + 1;
    table->block_count = count;
    return VI_OK;
  }
  char list[600] = "";
  for (size_t k = 0; k < vi_min(count, MAX_LISTED_NAMES); k++)
    vi_append_formatted(list, sizeof list, "%s%.40s", k ? ", " : "", names[k]);
  if (count > MAX_LISTED_NAMES)
    vi_append_formatted(list, sizeof list, " and %zu more", count - MAX_LISTED_NAMES);
  if (block)
    return VI_INPUT_ERROR(cx, "there is no array '%s'; the arrays are: %s", block, list);
  return VI_INPUT_ERROR(cx, "it holds %zu arrays; choose one, as in %s:%s; the arrays are: %s", count,
                        table->path, names[0], list);
}

vi_status vi_reject_matlab_class(vi_context *cx, const char *name, const char *class_name) {
  static const char *const DESCRIPTIONS[] = {"an object", "a struct", "a cell array", "text"};
  return VI_INPUT_ERROR(cx, "%s is %s; save a plain array of numbers", name,
                        DESCRIPTIONS[1 + vi_find_choice("struct|cell|char", class_name)]);
}

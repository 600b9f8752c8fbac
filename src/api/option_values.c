#include "api/option_values.h"

#include "base/text.h"
#include <string.h>

static constexpr size_t MAX_GRID_SIZE = 10000000;

bool vi_is_grid_range(const char *text) {
  return strncasecmp(text, "log:", 4) == 0 ||
         (strchr(text, ':') && text[strspn(text, "0123456789+-.,eE: ")] == 0);
}

vi_status vi_parse_grid(vi_context *cx, vi_pool *pool, const char *text, vi_grid *grid) {
  const bool logarithmic = strncasecmp(text, "log:", 4) == 0;
  const vi_string_list fields = vi_split_string(pool, logarithmic ? text + 4 : text, ':');
  VI_TRY(vi_check_allocation(cx, pool));
  double first, last;
  size_t size;
  if (fields.count != 3 || !vi_parse_number(fields.items[0], &first) ||
      !vi_parse_number(fields.items[1], &last) || !vi_parse_count(fields.items[2], &size))
    return VI_INPUT_ERROR(cx, "--grid takes A:B:N, log:A:B:N or a file, not '%s'", text);
  if (size > MAX_GRID_SIZE)
    return VI_INPUT_ERROR(cx, "a grid may have at most %zu points, not %zu", MAX_GRID_SIZE, size);
  return vi_create_uniform_grid(cx, pool, first, last, size, logarithmic, grid);
}

size_t vi_parse_shape(const char *text, size_t *shape) {
  for (size_t axes = 0; axes < VI_MAX_AXES; axes++) {
    char extent[32] = "";
    const size_t length = strcspn(text, "xX");
    vi_append_formatted(extent, sizeof extent, "%.*s", (int)length, text);
    if (!vi_parse_count(extent, &shape[axes]))
      return 0;
    if (!text[length])
      return axes + 1;
    text += length + 1;
  }
  return 0;
}

vi_status vi_reshape_grid(vi_context *cx, const char *shape, vi_grid *grid) {
  if (grid->position)
    return VI_INPUT_ERROR(cx, "--shape does not go with a grid or a kernel, which are one-dimensional");
  grid->axis_count = vi_parse_shape(shape, grid->shape);
  if (grid->axis_count == 0)
    return VI_INPUT_ERROR(cx, "--shape takes up to three extents, as in 20x100, not '%s'", shape);
  double size = 1;
  for (size_t axis = 0; axis < grid->axis_count; axis++)
    size *= (double)grid->shape[axis];
  if (size != (double)grid->size)
    return VI_INPUT_ERROR(cx, "--shape %s makes %.0f unknowns, but H has %zu columns", shape, size,
                          grid->size);
  return VI_OK;
}

vi_status vi_parse_parameter_prior(vi_context *cx, const char *text, vi_parameter_prior *prior) {
  VI_SCRATCH(scratch);
  const size_t length = strlen(text);
  const size_t parenthesis = strcspn(text, "(");
  const bool has_arguments = parenthesis + 1 < length && text[length - 1] == ')';
  const char *name = vi_format_string(&scratch, "%.*s", (int)strcspn(text, "( "), text);
  const char *arguments = has_arguments ? vi_format_string(&scratch, "%.*s", (int)(length - parenthesis - 2),
                                                           text + parenthesis + 1)
                                        : "";
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_string_list numbers = vi_split_string(&scratch, arguments, ',');
  VI_TRY(vi_check_allocation(cx, &scratch));
  prior->family = (vi_parameter_prior_family)(1 + vi_find_choice("normal|gamma|lognormal", name));
  if (prior->family == VI_FLAT || numbers.count != 2 || !vi_parse_number(numbers.items[0], &prior->a) ||
      !vi_parse_number(numbers.items[1], &prior->b) || !(prior->b > 0) ||
      (prior->family == VI_GAMMA && !(prior->a > 0)))
    return VI_INPUT_ERROR(
        cx,
        "a prior is normal(MEAN,SD), gamma(SHAPE,RATE) or lognormal(MEANLOG,SDLOG), with a positive "
        "sd, shape and rate, not '%s'",
        text);
  return VI_OK;
}

#include "io/formats/modules/tiff_stack.h"

#include "base/text.h"
#include <ctype.h>
#include <jansson.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static constexpr size_t ALL_POSITIONS = SIZE_MAX;

/* The parsed form of a block such as "c=2,t=5". Each number counts from 1, and is 0 if it was not given. */
typedef struct {
  size_t numbers['z' + 1]; /* by the axis's letter; 's' is the sample within a pixel */
  size_t image_number;
} stack_coordinates;

static vi_status parse_coordinates(vi_context *cx, const char *block, stack_coordinates *coordinates) {
  VI_SCRATCH(scratch);
  const vi_string_list items = block ? vi_split_string(&scratch, block, ',') : (vi_string_list){};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < items.count; k++) {
    const char *item = items.items[k];
    const char *equals = strchr(item, '=');
    const char *value = equals ? equals + 1 : item;
    size_t *number = equals ? nullptr : &coordinates->numbers['c'];
    if (strncmp(item, "image=", strlen("image=")) == 0)
      number = &coordinates->image_number;
    else if (equals == item + 1 && *item >= 'a' && *item <= 'z')
      number = &coordinates->numbers[(size_t)*item];
    if (number == &coordinates->numbers['c'] && strcmp(value, "all") == 0)
      *number = ALL_POSITIONS;
    else if (!number || !vi_parse_count(value, number))
      return VI_INPUT_ERROR(cx, "'%s' is neither a channel's number nor a position such as c=2,t=5", item);
  }
  return VI_OK;
}

static size_t parse_imagej_count(const char *description, const char *key) {
  const char *found = strstr(description, key);
  return found ? vi_max(strtoul(found + strlen(key), nullptr, 10), 1) : 1;
}

/* ImageJ omits the counts that are 1. A plain stack may have only `images`. */
static void parse_imagej_stack(const char *description, vi_stack *stack) {
  *stack = (vi_stack){.axis_count = 3,
                      .axes = {{'t', parse_imagej_count(description, "\nframes=")},
                               {'z', parse_imagej_count(description, "\nslices=")},
                               {'c', parse_imagej_count(description, "\nchannels=")}}};
  if (stack->axes[0].extent == 1 && stack->axes[1].extent == 1 && stack->axes[2].extent == 1)
    stack->axes[1].extent = parse_imagej_count(description, "\nimages=");
}

/* tifffile records the array's shape as JSON. Its trailing axes make up a page, and the others the stack.
 * Axes without a name are called i, j, k and so on. */
static void parse_tifffile_stack(const vi_stack_request *request, vi_stack *stack) {
  json_t *object = json_loads(request->description, 0, nullptr);
  const json_t *shape = json_object_get(object, "shape");
  const char *names = json_string_value(json_object_get(object, "axes"));
  const bool has_names = names && strlen(names) == json_array_size(shape);
  size_t axis_count = json_array_size(shape);
  double item_count = 1;
  while (axis_count > 0 && item_count < (double)request->page_item_count)
    item_count *= json_number_value(json_array_get(shape, --axis_count));
  if (item_count == (double)request->page_item_count && axis_count <= VI_MAX_STACK_AXES)
    stack->axis_count = axis_count;
  for (size_t axis = 0; axis < stack->axis_count; axis++) {
    const json_int_t extent = json_integer_value(json_array_get(shape, axis));
    const char name = (char)(has_names ? tolower((unsigned char)names[axis]) : '?');
    stack->axes[axis] = (vi_stack_axis){.name = (char)(strchr("czt", name) ? name : 'i' + (int)axis),
                                        .extent = extent > 0 ? (size_t)extent : 0};
  }
  json_decref(object);
}

/* A program that copies some pages of a stack may leave the description of the whole. That is ignored, unless
 * the pages could then be a mixture of channels, slices and frames. */
static vi_status match_page_count(vi_context *cx, const vi_stack_request *request, vi_stack *stack) {
  double plane_count = 1;
  size_t long_axis_count = 0;
  for (size_t axis = 0; axis < stack->axis_count; axis++) {
    plane_count *= (double)stack->axes[axis].extent;
    long_axis_count += stack->axes[axis].extent > 1;
  }
  if (plane_count == (double)request->page_count ||
      (plane_count > 1 && plane_count <= (double)request->contiguous_capacity)) {
    stack->plane_count = (size_t)plane_count;
    return VI_OK;
  }
  if (plane_count > 1 && request->contiguous_capacity > 1)
    return VI_INPUT_ERROR(cx, "the stack is cut short: its description gives %.0f planes, and %zu follow",
                          plane_count, request->contiguous_capacity);
  if (long_axis_count > 1 && request->page_count > 1)
    return VI_INPUT_ERROR(cx, "its description gives %.0f planes along %zu axes, but it has %zu pages",
                          plane_count, long_axis_count, request->page_count);
  *stack = (vi_stack){.axis_count = 1,
                      .axes = {{request->is_volumetric ? 't' : 'z', request->page_count}},
                      .plane_count = request->page_count};
  return VI_OK;
}

static vi_status parse_stack(vi_context *cx, vi_pool *pool, const vi_stack_request *request,
                             size_t image_number, vi_stack *stack) {
  const char *description = request->description;
  *stack = (vi_stack){};
  if (request->page_count > 1 && *description == '<' && strstr(description, "OME>"))
    return vi_parse_ome_stack(cx, pool, request, image_number, stack);
  if (image_number > 1)
    return VI_INPUT_ERROR(cx, "there is no image %zu; the file has one", image_number);
  if (strncmp(description, "ImageJ=", strlen("ImageJ=")) == 0)
    parse_imagej_stack(description, stack);
  else if (*description == '{')
    parse_tifffile_stack(request, stack);
  return match_page_count(cx, request, stack);
}

static vi_status reject_free_axis(vi_context *cx, const char *path, const vi_stack *stack, size_t free_axis) {
  const vi_stack_axis axis = stack->axes[free_axis];
  char extents[200] = "";
  for (size_t k = 0; k < stack->axis_count; k++)
    vi_append_formatted(extents, sizeof extents, "%s%c=%zu", k ? ", " : "", stack->axes[k].name,
                        stack->axes[k].extent);
  if (axis.name == 'c')
    return VI_INPUT_ERROR(
        cx,
        "the stack has %zu channels (its axes are %s); choose one, as in %s:c=1, or take them as "
        "slices with c=all",
        axis.extent, extents, path);
  return VI_INPUT_ERROR(cx,
                        "the stack has more than three dimensions (its axes are %s); fix one, as in %s:%c=1",
                        extents, path, axis.name);
}

/* Consumes the coordinates of the stack's axes. At most one axis remains, and never the channels by default.
 */
static vi_status fix_axes(vi_context *cx, const char *path, const vi_stack *stack,
                          stack_coordinates *coordinates, vi_plane_selection *selection) {
  *selection = (vi_plane_selection){.count = 1};
  for (size_t k = stack->axis_count, stride = 1; k-- > 0; stride *= stack->axes[k].extent) {
    const vi_stack_axis axis = stack->axes[k];
    const size_t number = coordinates->numbers[(size_t)axis.name];
    if (axis.extent == 1 && axis.name == 'c')
      continue; /* Then c refers to the samples. */
    coordinates->numbers[(size_t)axis.name] = 0;
    if (number > 0 && number != ALL_POSITIONS) {
      if (number > axis.extent)
        return VI_INPUT_ERROR(cx, "there is no position %c=%zu; that axis has %zu", axis.name, number,
                              axis.extent);
      selection->first += (number - 1) * stride;
    } else if (axis.extent > 1) {
      if (selection->count > 1 || (axis.name == 'c' && number != ALL_POSITIONS))
        return reject_free_axis(cx, path, stack, k);
      selection->count = axis.extent;
      selection->stride = stride;
    }
  }
  return VI_OK;
}

vi_status vi_select_planes(vi_context *cx, vi_pool *pool, const vi_stack_request *request, vi_stack *stack,
                           vi_plane_selection *selection) {
  stack_coordinates coordinates = {};
  VI_TRY(parse_coordinates(cx, request->block, &coordinates));
  if (request->is_volumetric && coordinates.numbers['z'])
    return VI_INPUT_ERROR(cx, "a page with an ImageDepth tag is read whole, so z cannot be fixed");
  VI_TRY(parse_stack(cx, pool, request, coordinates.image_number, stack));
  VI_TRY(fix_axes(cx, request->path, stack, &coordinates, selection));
  size_t *sample_number = &coordinates.numbers[coordinates.numbers['s'] ? 's' : 'c'];
  selection->sample_number = *sample_number == ALL_POSITIONS ? 0 : *sample_number;
  *sample_number = 0;
  for (size_t name = 'a'; name <= 'z'; name++)
    if (coordinates.numbers[name] > 1)
      return VI_INPUT_ERROR(cx, "the stack has no axis '%c'", (int)name);
  return VI_OK;
}

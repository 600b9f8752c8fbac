/* The OME-XML in an OME-TIFF. Each Image has a Pixels element with the extents and order of its axes, whose
 * TiffData elements map planes to pages. A UUID inside one says which file holds those pages. */
#include "io/formats/modules/tiff_stack.h"

#include <ctype.h>
#include <expat.h>
#include <stdlib.h>
#include <string.h>

/* A stack may continue in other files, so its planes can outnumber this file's pages. */
static constexpr double MAX_PLANE_COUNT = 1e7;

typedef struct {
  vi_pool *pool;
  size_t page_count;
  size_t selected_image, image_count; /* from 1 */
  vi_stack *stack;
  size_t channel_count;            /* the Channel elements so far, each of which may have several samples */
  size_t first_plane, plane_count; /* of the latest TiffData */
  const char *file_uuid;
  char uuid[100];
  size_t uuid_length;
  bool is_invalid;
} ome_parser;

static const char *find_attribute(const char **attributes, const char *name) {
  for (; *attributes; attributes += 2)
    if (strcmp(*attributes, name) == 0)
      return attributes[1];
  return nullptr;
}

static size_t parse_count(const char **attributes, const char *name, size_t default_value) {
  const char *text = find_attribute(attributes, name);
  return text ? strtoul(text, nullptr, 10) : default_value;
}

static const char *strip_namespace(const char *name) {
  const char *colon = strrchr(name, ':');
  return colon ? colon + 1 : name;
}

/* DimensionOrder is XY followed by the other axes, with the fastest first. */
static void parse_pixels(ome_parser *parser, const char **attributes) {
  vi_stack *stack = parser->stack;
  const char *order = find_attribute(attributes, "DimensionOrder");
  parser->is_invalid |=
      stack->axis_count > 0 || !order || strlen(order) != 5 || strspn(order + 2, "CTZ") != 3;
  if (parser->is_invalid)
    return;
  double plane_count = 1;
  stack->axis_count = 3;
  for (size_t axis = 0; axis < 3; axis++) {
    const char key[] = {'S', 'i', 'z', 'e', order[4 - axis], '\0'};
    stack->axes[axis] = (vi_stack_axis){(char)tolower(order[4 - axis]), parse_count(attributes, key, 1)};
    plane_count *= (double)stack->axes[axis].extent;
  }
  parser->is_invalid = plane_count < 1 || plane_count > MAX_PLANE_COUNT;
  stack->plane_count = parser->is_invalid ? 0 : (size_t)plane_count;
}

/* SizeC counts samples, but the samples of one channel share a page. */
static void parse_channel(ome_parser *parser, const char **attributes) {
  vi_stack *stack = parser->stack;
  const size_t sample_count = parse_count(attributes, "SamplesPerPixel", 1);
  if (parser->channel_count++ > 0 || sample_count < 2 || stack->page_numbers)
    return;
  for (size_t axis = 0; axis < stack->axis_count; axis++)
    if (stack->axes[axis].name == 'c' && stack->axes[axis].extent % sample_count == 0) {
      stack->axes[axis].extent /= sample_count;
      stack->plane_count /= sample_count;
    }
}

static void parse_tiff_data(ome_parser *parser, const char **attributes) {
  vi_stack *stack = parser->stack;
  if (!stack->page_numbers)
    stack->page_numbers = VI_NEW(parser->pool, size_t, stack->plane_count);
  size_t first_plane = 0;
  for (size_t axis = 0; axis < stack->axis_count; axis++) {
    const char key[] = {'F', 'i', 'r', 's', 't', (char)toupper(stack->axes[axis].name), '\0'};
    const size_t position = parse_count(attributes, key, 0);
    parser->is_invalid |= position >= stack->axes[axis].extent;
    first_plane = first_plane * stack->axes[axis].extent + position;
  }
  if (parser->is_invalid || !stack->page_numbers)
    return;
  const size_t default_count = find_attribute(attributes, "IFD") ? 1 : parser->page_count;
  const size_t count =
      parse_count(attributes, "PlaneCount", parse_count(attributes, "NumPlanes", default_count));
  const size_t first_page = parse_count(attributes, "IFD", 0);
  parser->first_plane = first_plane;
  parser->plane_count = vi_min(count, stack->plane_count - first_plane);
  for (size_t k = 0; k < parser->plane_count; k++)
    stack->page_numbers[first_plane + k] = first_page + k + 1;
}

static void start_element(void *state, const char *qualified_name, const char **attributes) {
  ome_parser *parser = state;
  const char *name = strip_namespace(qualified_name);
  parser->uuid_length = 0;
  if (strcmp(name, "OME") == 0 && find_attribute(attributes, "UUID"))
    parser->file_uuid = vi_format_string(parser->pool, "%s", find_attribute(attributes, "UUID"));
  parser->image_count += strcmp(name, "Image") == 0;
  if (parser->image_count != parser->selected_image || parser->is_invalid)
    return;
  if (strcmp(name, "Pixels") == 0)
    parse_pixels(parser, attributes);
  else if (strcmp(name, "Channel") == 0)
    parse_channel(parser, attributes);
  else if (strcmp(name, "TiffData") == 0 && parser->stack->plane_count > 0)
    parse_tiff_data(parser, attributes);
}

static void append_text(void *state, const char *text, int length) {
  ome_parser *parser = state;
  for (int k = 0; k < length && parser->uuid_length + 1 < sizeof parser->uuid; k++)
    if (!isspace((unsigned char)text[k]))
      parser->uuid[parser->uuid_length++] = text[k];
}

static void end_element(void *state, const char *name) {
  ome_parser *parser = state;
  parser->uuid[parser->uuid_length] = '\0';
  const bool names_other_file = strcmp(strip_namespace(name), "UUID") == 0 && parser->file_uuid &&
                                strcmp(parser->uuid, parser->file_uuid) != 0;
  if (names_other_file && parser->image_count == parser->selected_image && parser->plane_count > 0)
    memset(parser->stack->page_numbers + parser->first_plane, 0, parser->plane_count * sizeof(size_t));
}

vi_status vi_parse_ome_stack(vi_context *cx, vi_pool *pool, const vi_stack_request *request,
                             size_t image_number, vi_stack *stack) {
  ome_parser parser = {.pool = pool,
                       .page_count = request->page_count,
                       .selected_image = vi_max(image_number, 1),
                       .stack = stack};
  XML_Parser xml = XML_ParserCreate(nullptr);
  if (!xml)
    return vi_check_allocation(cx, nullptr);
  XML_SetUserData(xml, &parser);
  XML_SetElementHandler(xml, start_element, end_element);
  XML_SetCharacterDataHandler(xml, append_text);
  XML_Parse(xml, request->description, (int)strlen(request->description), true);
  const enum XML_Error code = XML_GetErrorCode(xml);
  XML_ParserFree(xml);
  VI_TRY(vi_check_allocation(cx, pool));
  if (code != XML_ERROR_NONE)
    return VI_INPUT_ERROR(cx, "its OME-XML is damaged: %s", XML_ErrorString(code));
  if (parser.image_count == 0)
    return VI_INPUT_ERROR(cx, "its OME metadata are in another file, so its channels and slices are unknown");
  if (image_number > parser.image_count || (image_number == 0 && parser.image_count > 1))
    return VI_INPUT_ERROR(cx, "it holds %zu OME images; choose one, as in %s:image=1", parser.image_count,
                          request->path);
  if (parser.is_invalid || stack->plane_count == 0 ||
      (!stack->page_numbers && stack->plane_count > request->page_count))
    return VI_INPUT_ERROR(cx,
                          "its OME-XML gives no valid DimensionOrder, sizes and TiffData for its %zu pages",
                          request->page_count);
  return VI_OK;
}

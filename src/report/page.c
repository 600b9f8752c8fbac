#include "report/page.h"

#include "base/text.h"
#include <math.h>
#include <stdarg.h>

static const char STYLE_SHEET[] = {
#embed "page.css" suffix(, 0)
};

static void add_item(vi_page *page, vi_page_item item) {
  vi_page_item *items = vi_reserve_capacity(page->pool, page->items, page->item_count + 1, sizeof *items);
  if (!items)
    return;
  page->items = items;
  items[page->item_count++] = item;
}

void vi_add_html(vi_page *page, const char *html) {
  add_item(page, (vi_page_item){.kind = VI_HTML, .text = html});
}

void vi_add_text(vi_page *page, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *text = vi_vformat_string(page->pool, format, arguments);
  va_end(arguments);
  add_item(page, (vi_page_item){.kind = VI_PLAIN_TEXT, .text = text});
}

void vi_add_element(vi_page *page, const char *tag, const char *text) {
  vi_add_html(page, vi_format_string(page->pool, "<%s>", tag));
  add_item(page, (vi_page_item){.kind = VI_PLAIN_TEXT, .text = text});
  vi_add_html(page, vi_format_string(page->pool, "</%s>", tag));
}

void vi_begin_table(vi_page *page, const char *header) {
  const vi_string_list titles = header ? vi_split_string(page->pool, header, '|') : (vi_string_list){};
  vi_add_html(page, "<div><table><tr>");
  for (size_t k = 0; k < titles.count; k++)
    vi_add_element(page, "th", titles.items[k]);
}

void vi_begin_table_row(vi_page *page, const char *name) {
  vi_add_html(page, "\n<tr>");
  vi_add_element(page, "th", name);
}

void vi_add_number_cell(vi_page *page, double value, int decimals) {
  const char *sign = value < 0 ? "\u2212" : "";
  if (isnan(value))
    vi_add_element(page, "td", "\u2013");
  else if (decimals < 0)
    vi_add_element(page, "td", vi_format_string(page->pool, "%s%.*g", sign, -decimals, fabs(value)));
  else
    vi_add_element(page, "td", vi_format_string(page->pool, "%s%.*f", sign, decimals, fabs(value)));
}

void vi_end_table(vi_page *page) { vi_add_html(page, "</table></div>\n"); }

vi_figure *vi_add_figure(vi_page *page, const char *name, vi_figure_size size, const char *caption) {
  vi_figure *figure = VI_NEW(page->pool, vi_figure, 1);
  add_item(page, (vi_page_item){.kind = VI_FIGURE, .figure = figure});
  if (!figure)
    figure = &page->dummy_figure;
  const char *prefix = page->figure_prefix ? page->figure_prefix : "";
  const char *path = vi_format_string(page->pool, "figures/%s%s.svg", prefix, name ? name : "");
  *figure = (vi_figure){.path = path, .caption = caption, .size = size};
  return figure;
}

double *vi_copy_to_page(vi_page *page, const double *values, size_t count, size_t stride) {
  const vi_matrix source = {
      .values = (double *)values, .rows = count, .cols = 1, .row_stride = stride, .col_stride = 1};
  return vi_clone_matrix(page->pool, source).values;
}

double *vi_create_sequence(vi_page *page, double first, double step, size_t count) {
  double *values = vi_allocate_doubles(page->pool, count);
  for (size_t k = 0; values && k < count; k++)
    values[k] = first + (double)k * step;
  return values;
}

void vi_add_single_mark(vi_page *page, vi_figure *figure, vi_layer style, double x, double y) {
  style.count = 1;
  style.x = style.mark == VI_HORIZONTAL_RULES ? nullptr : vi_create_sequence(page, x, 0, 1);
  style.y = style.mark == VI_VERTICAL_RULES ? nullptr : vi_create_sequence(page, y, 0, 1);
  vi_add_layer(figure, style);
}

vi_status vi_write_figure(vi_context *cx, const vi_output *output, FILE *stream) {
  return vi_write_svg(cx, output->page->items[output->file->set].figure, stream);
}

static vi_status write_figure_element(vi_context *cx, const vi_figure *figure, FILE *stream) {
  fputs("\n<figure>", stream);
  VI_TRY(vi_write_svg(cx, figure, stream));
  if (figure->caption) {
    fputs("<figcaption>", stream);
    vi_write_escaped(figure->caption, stream);
    fputs("</figcaption>", stream);
  }
  fputs("</figure>\n", stream);
  return VI_OK;
}

vi_status vi_write_page(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_page *page = output->page;
  fprintf(stream,
          "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
          "<meta name=\"viewport\" content=\"width=device-width\">\n<style>%s</style>\n",
          STYLE_SHEET);
  for (const vi_page_item *item = page->items; item < page->items + page->item_count; item++)
    if (item->kind == VI_FIGURE)
      VI_TRY(write_figure_element(cx, item->figure, stream));
    else if (item->kind == VI_HTML)
      fputs(item->text, stream);
    else
      vi_write_escaped(item->text, stream);
  fputs("\n</body></html>\n", stream);
  return VI_OK;
}

/* The report: one HTML page with inline SVG figures and no scripts, built as a list of items. */
#ifndef VI_REPORT_PAGE_H
#define VI_REPORT_PAGE_H

#include "io/write.h"
#include "report/draw/figure.h"

typedef struct {
  enum { VI_HTML, VI_PLAIN_TEXT, VI_FIGURE } kind;
  const char *text;
  vi_figure *figure;
} vi_page_item;

/* The functions that add items return no status: the pool records a failed allocation, and the caller checks
 * it later. */
typedef struct vi_page {
  vi_pool *pool;
  const vi_output *output;
  vi_page_item *items;
  size_t item_count;
  const char *figure_prefix; /* of the figures' file names; or nullptr */
  vi_figure dummy_figure;    /* vi_add_figure returns it after a failed allocation */
} vi_page;

/* `pool` owns the page. */
vi_status vi_compose_page(vi_context *cx, vi_pool *pool, const vi_output *output, const vi_page **out);

/* The first writes output->page as HTML. The second writes its item number output->file->set as SVG. */
vi_writer vi_write_page, vi_write_figure;

/* `html` is written verbatim, so it must not contain user input. */
void vi_add_html(vi_page *page, const char *html);

/* The text is escaped, so it may contain user input. */
void vi_add_text(vi_page *page, const char *format, ...) VI_PRINTF(2);

/* Adds <tag>text</tag>, with `text` escaped. */
void vi_add_element(vi_page *page, const char *tag, const char *text);

/* `header` lists the column titles, separated by '|'. More "th" elements may follow before the first row. */
void vi_begin_table(vi_page *page, const char *header);
void vi_begin_table_row(vi_page *page, const char *name);
void vi_end_table(vi_page *page);

/* A negative `decimals` gives that many significant digits. NaN becomes a dash. */
void vi_add_number_cell(vi_page *page, double value, int decimals);

/* Never returns nullptr. */
vi_figure *vi_add_figure(vi_page *page, const char *name, vi_figure_size size, const char *caption);

/* Each returns a contiguous array that the page owns, or nullptr if the allocation fails. The second holds
 * first, first + step, and so on. */
double *vi_copy_to_page(vi_page *page, const double *values, size_t count, size_t stride);
double *vi_create_sequence(vi_page *page, double first, double step, size_t count);

/* Adds a layer of one point or one rule. `style` gives its mark, colour and label. */
void vi_add_single_mark(vi_page *page, vi_figure *figure, vi_layer style, double x, double y);

#endif

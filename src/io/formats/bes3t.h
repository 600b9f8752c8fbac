/* Bruker's BES3T: a text descriptor (.DSC), the binary data (.DTA), and for an unevenly spaced first axis its
 * coordinates (.XGF). */
#ifndef VI_IO_FORMATS_BES3T_H
#define VI_IO_FORMATS_BES3T_H

#include "io/formats/format.h"

/* True if `path` is a descriptor, or a .DTA file with a .DSC file beside it. */
bool vi_is_bes3t(vi_source source, const char *path);

/* `source` is the file at table->path. The reader opens the others. */
vi_reader vi_read_bes3t;

/* `descriptor` is UTF-8. `axis` is unused unless XTYP is IGD. */
vi_status vi_parse_bes3t(vi_context *cx, vi_pool *pool, const char *descriptor, vi_source data,
                         vi_source axis, vi_table *table);

#endif

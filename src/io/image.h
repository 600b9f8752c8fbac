/* Applies --psf and --mask to a job's data, and passes sparse files to the problem. */
#ifndef VI_IO_IMAGE_H
#define VI_IO_IMAGE_H

#include "io/job.h"

/* True if the data may be an image, and not a table. */
bool vi_may_be_image(const vi_problem *problem);

/* Reads the psf. An image becomes one column, and gives the unknowns its shape. Masked data become missing.
 */
vi_status vi_apply_image_options(vi_context *cx, vi_job *job, vi_table *table);

/* Converts a coordinate list to compressed sparse rows, which `pool` owns. */
vi_status vi_convert_to_csr(vi_context *cx, vi_pool *pool, const vi_coordinate_matrix *entries,
                            vi_sparse_matrix *matrix);

#endif

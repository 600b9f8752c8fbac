/* The progress line on a terminal, and signal handling. */
#ifndef VI_CLI_PROGRESS_H
#define VI_CLI_PROGRESS_H

#include <varinv/varinv.h>

void enable_progress(vi_problem *problem);
void clear_progress();

/* Makes SIGINT and SIGTERM cancel through the monitor, so that temporary files are removed. */
void defer_interrupts();

/* Makes a write to a closed pipe fail, instead of ending the process. */
void survive_closed_pipe();
bool was_pipe_closed();

#endif

#include "progress.h"

#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t interrupted, pipe_was_closed;
static double next_update_time;
static bool is_line_shown;

static double get_seconds() {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static bool show_progress(void *problem, const char *stage, double fraction) {
  if (get_seconds() >= next_update_time && isatty(STDERR_FILENO)) {
    fprintf(stderr, "\r\033[K%s: %.0f%%", stage, 100 * fraction);
    if (vi_seconds_left(problem) >= 0)
      fprintf(stderr, ", about %.0f s left", vi_seconds_left(problem) + 0.5);
    is_line_shown = true;
    next_update_time = get_seconds() + 0.1;
  }
  return !interrupted;
}

void enable_progress(vi_problem *problem) {
  next_update_time = get_seconds() + 0.5;
  vi_set_monitor(problem, show_progress, problem);
}

void clear_progress() {
  if (is_line_shown)
    fputs("\r\033[K", stderr);
  is_line_shown = false;
}

static void record_interrupt(int signal_number) { interrupted = signal_number; }

void defer_interrupts() {
  signal(SIGINT, record_interrupt);
  signal(SIGTERM, record_interrupt);
}

static void record_closed_pipe(int) { pipe_was_closed = true; }

void survive_closed_pipe() {
  sigaction(SIGPIPE, &(struct sigaction){.sa_handler = record_closed_pipe}, nullptr);
}

bool was_pipe_closed() { return pipe_was_closed; }

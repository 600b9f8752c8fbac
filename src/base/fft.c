#include "base/fft.h"

#include <pthread.h>

static void install_planner_locks() {
  fftw_make_planner_thread_safe();
  fftwf_make_planner_thread_safe();
}

void vi_make_fft_planner_thread_safe() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_planner_locks);
}

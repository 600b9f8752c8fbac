/* Inverts a decay, given as a table of times and signals, and writes an HTML report.
 * Usage: file_to_report DATA_FILE REPORT_FILE */
#include <varinv/io.h>

static vi_status write_report(vi_job *job, const char *report_path, vi_error *error) {
  vi_summary area = {};
  vi_status status = vi_job_solve(job, error);
  if (status == VI_OK)
    status = vi_result_summary(vi_job_result(job, 0), "area", &area, error);
  if (status == VI_OK)
    status = vi_job_report(job, report_path, error);
  if (status == VI_OK)
    printf("area = %g +- %g\n", area.mean, area.sd);
  return status;
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fputs("usage: file_to_report DATA_FILE REPORT_FILE\n", stderr);
    return 1;
  }
  vi_error error = {.status = VI_ERROR_MEMORY, .message = "out of memory"};
  vi_problem *problem = vi_problem_create();
  vi_job *job = nullptr;
  vi_status status = problem ? vi_set(problem, "kernel", "decay", &error) : error.status;
  if (status == VI_OK)
    status = vi_job_read(problem, argv[1], &job, &error);
  if (status == VI_OK)
    status = write_report(job, argv[2], &error);
  if (status != VI_OK)
    fprintf(stderr, "%s\n", error.message);
  vi_job_free(job);
  vi_problem_free(problem);
  return status == VI_OK ? 0 : 1;
}

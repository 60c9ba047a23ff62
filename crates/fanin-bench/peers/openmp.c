// An OpenMP loop, as a peer for `fanin-bench pool`.
//
// Arguments: threads, tasks, each task's nanoseconds, idle nanoseconds before each launch.
// Stdin: repeat counts, each of which is answered with the nanoseconds that its launches took.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void rest(long nanos) { nanosleep(&(struct timespec){.tv_nsec = nanos}, NULL); }

static void launch(int threads, int tasks, long task_nanos) {
#pragma omp parallel for num_threads(tasks < threads ? tasks : threads)
  for (int task = 0; task < tasks; task++) {
    __asm__ volatile("" : : "r"(task) : "memory");
    if (task_nanos > 0) {
      for (long end = now() + task_nanos; now() < end;) continue;
    }
  }
}

int main(int argc, char **argv) {
  if (argc != 5) return 2;
  const int threads = atoi(argv[1]), tasks = atoi(argv[2]);
  const long task_nanos = atol(argv[3]), idle_nanos = atol(argv[4]);

  for (long repeats; scanf("%ld", &repeats) == 1;) {
    launch(threads, tasks, task_nanos);
    long idle = 0;
    const long start = now();
    while (repeats-- > 0) {
      if (idle_nanos > 0) {
        const long before = now();
        rest(idle_nanos);
        idle += now() - before;
      }
      launch(threads, tasks, task_nanos);
    }
    const long elapsed = now() - start - idle;
    // OpenMP's workers spin on for milliseconds, which must not fall in the next contender's turn.
    rest(50000000);
    printf("%ld\n", elapsed);
    fflush(stdout);
  }
  return 0;
}

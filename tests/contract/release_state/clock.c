// This library is preloaded into the daemon. It sets the wall clock back by SECONDS, so that nothing in a
// saved state has expired.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME) now->tv_sec -= SECONDS;
    return result;
}

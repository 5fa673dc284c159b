/* Prints the nanoseconds that a cache line takes from one CPU to another.
 *
 *   cc -O2 -pthread core_distance.c -o core_distance && ./core_distance 0 1
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define TRIPS 2000
#define REPEATS 9

static _Alignas(128) atomic_uint ball;

static void move_to(const char *cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(atoi(cpu), &only);
    if (sched_setaffinity(0, sizeof only, &only) != 0) {
        perror("core_distance");
        exit(1);
    }
}

static void hit(unsigned awaited) {
    while (atomic_load(&ball) != awaited) {}
    atomic_store(&ball, awaited + 1);
}

static void *answer(void *cpu) {
    move_to(cpu);
    for (unsigned trip = 0; trip < REPEATS * TRIPS; trip++) hit(2 * trip + 1);
    return NULL;
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * (double)time.tv_sec + (double)time.tv_nsec;
}

int main(int count, char **words) {
    pthread_t other;
    if (count != 3 || pthread_create(&other, NULL, answer, words[2]) != 0) {
        fputs("usage: core_distance CPU CPU\n", stderr);
        return 1;
    }
    move_to(words[1]);
    double least = 1e18;
    for (unsigned repeat = 0; repeat < REPEATS; repeat++) {
        double start = now_ns();
        for (unsigned trip = 0; trip < TRIPS; trip++) hit(2 * (repeat * TRIPS + trip));
        double each = (now_ns() - start) / (2 * TRIPS);
        if (each < least) least = each;
    }
    printf("%.1f\n", least);
    return pthread_join(other, NULL);
}

/* Fits y = 3x + 2 by gradient descent, with ordered calls. Each rank has a part of the points. */
#include <halay.h>
#include <stdio.h>
#include <stdlib.h>

enum { POINTS = 1000, STEPS = 100 };

static void check(halay_status status) {
    if (status != HALAY_OK) {
        fprintf(stderr, "%s\n", halay_error_message());
        exit(1);
    }
}

int main(void) {
    halay_set world;
    int32_t rank, size;
    check(halay_init(NULL, 0, &world));
    check(halay_rank(world, &rank));
    check(halay_size(world, &size));

    double line[2] = {rank, -rank}; /* slope and intercept */
    check(halay_broadcast(world, line, 2, HALAY_F64, 0, NULL));

    for (int step = 0; step < STEPS; step++) {
        double gradient[2] = {0, 0};
        for (int point = rank; point < POINTS; point += size) {
            double x = 2.0 * point / POINTS - 1;
            double miss = line[0] * x + line[1] - (3 * x + 2);
            gradient[0] += miss * x / POINTS;
            gradient[1] += miss / POINTS;
        }
        check(halay_allreduce(world, gradient, gradient, 2, HALAY_F64, HALAY_SUM, NULL));
        line[0] -= gradient[0];
        line[1] -= gradient[1];
    }

    if (rank == 0) printf("%d ranks found y = %.3fx + %.3f\n", size, line[0], line[1]);
    check(halay_shutdown(world));
}

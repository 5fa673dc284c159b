/* Preloaded, this makes any program one that runs MPI itself, from before main until its exit. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void finish(void) {
    int ranks = 1, rank;
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0)
        printf("MPI still has %d ranks\n", ranks);
    MPI_Finalize();
}

__attribute__((constructor)) static void start(void) {
    MPI_Init(NULL, NULL);
    atexit(finish);
}

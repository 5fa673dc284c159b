// Linked into mpi_collectives.c, sends its float32 allreduces to oneCCL. MPI's profiling
// interface keeps the rest, and so the timing and the checks, as they are for the MPIs.
#include <mpi.h>
#include <oneapi/ccl.hpp>

#include <cstdio>
#include <optional>

static std::optional<ccl::communicator> world;

extern "C" int MPI_Init(int *count, char ***words) {
    int provided, rank, ranks;
    ccl::init();
    // oneCCL's worker thread calls MPI too.
    PMPI_Init_thread(count, words, MPI_THREAD_MULTIPLE, &provided);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &ranks);

    auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
    auto address = store ? store->get_address() : ccl::kvs::address_type{};
    PMPI_Bcast(address.data(), static_cast<int>(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
    world.emplace(ccl::create_communicator(ranks, rank, store ? store : ccl::create_kvs(address)));
    return MPI_SUCCESS;
}

extern "C" int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm) {
    if (input != MPI_IN_PLACE || type != MPI_FLOAT || op != MPI_SUM)
        return PMPI_Allreduce(input, output, count, type, op, comm);
    ccl::allreduce(output, output, count, ccl::datatype::float32, ccl::reduction::sum, *world).wait();
    return MPI_SUCCESS;
}

extern "C" int MPI_Get_library_version(char *text, int *length) {
    auto version = ccl::get_library_version();
    *length = std::sprintf(text, "oneCCL %u.%u", version.major, version.minor);
    return MPI_SUCCESS;
}

extern "C" int MPI_Finalize() {
    world.reset();
    return PMPI_Finalize();
}

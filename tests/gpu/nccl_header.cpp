// Compiles only if NVIDIA's nccl.h agrees with claims.inc, which `gpu-check header` prints.
#include <climits>
#include <cstddef>
#include <utility>

#include <nccl.h>

template <size_t... Sizes, class Result, class... Parameters>
constexpr bool has_sizes(Result (*)(Parameters...)) {
    return std::is_same_v<std::index_sequence<Sizes...>,
                          std::index_sequence<sizeof(Result), sizeof(Parameters)...>>;
}

#include "claims.inc"

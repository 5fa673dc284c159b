// A backward pass with named calls: each layer's gradient travels while the next is computed.
#include <halay.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

static void check(halay_status status) {
    if (status != HALAY_OK) throw std::runtime_error(halay_error_message());
}

struct World {
    World() { check(halay_init(nullptr, 0, &handle)); }
    World(const World &) = delete;
    ~World() { halay_shutdown(handle); }

    halay_set handle = 0;
};

struct Layer {
    std::string name;
    std::vector<float> gradient;
    halay_pending pending;
};

int main() try {
    // Declared before the world, so that no exception frees a buffer that a call still has.
    std::vector<Layer> layers = {{"fc2", std::vector<float>(128 * 10), 0},
                                 {"fc1", std::vector<float>(784 * 128), 0}};
    World world;
    int32_t rank, size;
    check(halay_rank(world.handle, &rank));
    check(halay_size(world.handle, &size));

    halay_options options = HALAY_OPTIONS_INIT;
    options.compression = HALAY_BF16;
    for (Layer &layer : layers) {
        std::fill(layer.gradient.begin(), layer.gradient.end(), rank);  // stands for the real work
        options.priority++;  // the next step needs the first layers first
        float *data = layer.gradient.data();
        check(halay_submit_allreduce(world.handle, layer.name.c_str(), data, data,
                                     layer.gradient.size(), HALAY_F32, HALAY_AVERAGE, &options,
                                     &layer.pending));
    }
    for (Layer &layer : layers) check(halay_wait(layer.pending, nullptr, 0));

    if (rank == 0) std::cout << size << " ranks averaged " << layers[1].gradient.back() << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

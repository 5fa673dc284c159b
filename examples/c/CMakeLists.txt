cmake_minimum_required(VERSION 3.13)
project(halay_examples C CXX)

find_package(halay 0.1 REQUIRED)

add_executable(line line.c)
target_link_libraries(line halay::halay)

add_executable(layers layers.cpp)
target_link_libraries(layers halay::halay)

# These need no libhalay.so on the hosts that they run on.
add_executable(line-static line.c)
target_link_libraries(line-static halay::static)

add_executable(layers-static layers.cpp)
target_link_libraries(layers-static halay::static)

cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)

add_subdirectory(${TORSHQ_FOLDER} torshq)
add_executable(app app.cpp)
target_link_libraries(app PRIVATE torshq::compiled)

find_package(Catch2 REQUIRED)
if(Catch2_VERSION VERSION_LESS 3)
  add_library(test_main STATIC support/main.cpp)
  target_compile_options(test_main PRIVATE -O0)
  target_link_libraries(test_main PUBLIC Catch2::Catch2 trainer_settings)
else()
  add_library(test_main INTERFACE)
  target_link_libraries(test_main INTERFACE Catch2::Catch2WithMain trainer_settings)
endif()

# GPU tests are ordinary programs. ON_GPU goes before their command: it runs them on this machine's GPUs if there are
# any, and under the simulator if not.
set(ON_GPU ${CMAKE_CURRENT_SOURCE_DIR}/support/on-gpu ${CMAKE_CURRENT_BINARY_DIR}/gpusim/gpusim-run)
if(TRAINER_HAS_CUDA AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/gpusim/CMakeLists.txt AND NOT SKIP_GPUSIM)
  add_subdirectory(gpusim)
endif()

add_subdirectory(kernels)
add_subdirectory(comm)

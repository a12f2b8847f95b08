add_executable(comm_test cores_test.cpp placement_test.cpp)
target_link_libraries(comm_test PRIVATE trainer_comm test_main)
add_test(NAME comm COMMAND comm_test)
set_tests_properties(comm PROPERTIES LABELS cpu)

add_executable(comm_probe probe.cpp)
target_link_libraries(comm_probe PRIVATE trainer_comm trainer_kernels)

# Runs test_NAME.py on the probe. Further arguments go before the command.
function(add_probe_test name label)
  add_test(NAME comm_${name}
    COMMAND ${ARGN} ${TRAINER_PYTHON} -B -m pytest -q -rs -p no:cacheprovider
      ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  set(environment COMM_PROBE=$<TARGET_FILE:comm_probe>
    LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp:print_suppressions=0)
  set_tests_properties(comm_${name} PROPERTIES LABELS ${label} TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

if(TRAINER_PYTHON AND TRAINER_HAS_Gloo)
  foreach(name collectives failures launchers network)
    add_probe_test(${name} launch)
  endforeach()
else()
  message(STATUS "Launch tests: skipped, as they need Gloo, and Python with pytest")
endif()
if(TRAINER_PYTHON AND TRAINER_HAS_NCCL)
  add_probe_test(nccl gpu ${ON_GPU})
endif()

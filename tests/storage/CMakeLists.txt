add_executable(storage_test cache_test.cpp remote_test.cpp)
target_link_libraries(storage_test PRIVATE trainer_storage test_main)
target_compile_options(storage_test PRIVATE -O0)
add_test(NAME storage COMMAND storage_test)
set_tests_properties(storage PROPERTIES LABELS cpu)

add_executable(storage_probe probe.cpp)
target_link_libraries(storage_probe PRIVATE trainer_storage)

foreach(name compression format remote servers streaming)
  add_test(NAME storage_${name}
    COMMAND ${TRAINER_PYTHON} -B -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  # pytest exits with 5 when a whole file is skipped.
  set_tests_properties(storage_${name} PROPERTIES
    LABELS cpu TIMEOUT 600 SKIP_RETURN_CODE 5 ENVIRONMENT STORAGE_PROBE=$<TARGET_FILE:storage_probe>)
endforeach()

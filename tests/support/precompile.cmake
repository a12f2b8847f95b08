# Gives all of src/ one precompiled header. The ordinary build has none: it would hide a missing #include, and the code
# that is tested would not be the code that users get.

# Few parts use OpenMP, but files can share the header only if they agree on it.
target_compile_options(trainer_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:${OpenMP_CXX_FLAGS}>)

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(trainer_precompiled OBJECT ${CMAKE_CURRENT_BINARY_DIR}/precompiled.cpp)
find_package(nlohmann_json REQUIRED)
target_link_libraries(trainer_precompiled PRIVATE trainer_settings nlohmann_json::nlohmann_json)
target_precompile_headers(trainer_precompiled PRIVATE ${common_headers})

function(use_precompiled_header folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_target_property(type ${target} TYPE)
    if(type MATCHES "STATIC_LIBRARY|OBJECT_LIBRARY|EXECUTABLE")
      target_precompile_headers(${target} REUSE_FROM trainer_precompiled)
      # A file with flags of its own may be unable to use it, and is then only slower to compile.
      target_compile_options(${target} PRIVATE -Wno-error=invalid-pch)
    endif()
  endforeach()
  get_directory_property(folders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(folder ${folders})
    use_precompiled_header(${folder})
  endforeach()
endfunction()
use_precompiled_header(${PROJECT_SOURCE_DIR}/src)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_gemm dnnl)
else()
  set(default_gemm cblas)  # elsewhere, oneDNN's sgemm is slow reference code
endif()
set(TRAINER_GEMM ${default_gemm} CACHE STRING "The library for matrix products on the CPU: dnnl or cblas")

find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas)
find_library(CBLAS_LIBRARY NAMES openblas cblas blas)

if(TRAINER_GEMM STREQUAL "dnnl")
  # Debian's CMake package for oneDNN fails without the OpenCL development files, which we do not need.
  find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
  find_library(DNNL_LIBRARY dnnl REQUIRED)
  set(gemm_headers ${DNNL_INCLUDE_DIR})
  set(gemm_library ${DNNL_LIBRARY})
elseif(TRAINER_GEMM STREQUAL "cblas")
  if(NOT CBLAS_INCLUDE_DIR OR NOT CBLAS_LIBRARY)
    message(FATAL_ERROR "TRAINER_GEMM is cblas, but there is no CBLAS: install OpenBLAS and its headers")
  endif()
  set(gemm_headers ${CBLAS_INCLUDE_DIR})
  set(gemm_library ${CBLAS_LIBRARY})
else()
  message(FATAL_ERROR "TRAINER_GEMM is '${TRAINER_GEMM}', but must be dnnl or cblas")
endif()

find_package(hwy CONFIG REQUIRED)

find_sources(.)
list(FILTER sources EXCLUDE REGEX "/gemm_[a-z]*.cpp$")
add_library(trainer_kernels_cpu STATIC ${sources} gemm_${TRAINER_GEMM}.cpp)
target_include_directories(trainer_kernels_cpu SYSTEM PRIVATE ${gemm_headers})
target_link_libraries(trainer_kernels_cpu PUBLIC trainer_settings hwy::hwy PRIVATE trainer_base OpenMP::OpenMP_CXX ${gemm_library})
# A compiler that fuses multiplies and adds as it likes could round a loop's tail differently from its body.
target_compile_options(trainer_kernels_cpu PRIVATE -ffp-contract=off -fno-math-errno)

# The one object by which a build on CBLAS differs, for the tests of a build on oneDNN.
if(TRAINER_TESTS AND TRAINER_GEMM STREQUAL "dnnl" AND CBLAS_INCLUDE_DIR AND CBLAS_LIBRARY)
  add_library(trainer_gemm_cblas OBJECT gemm_cblas.cpp)
  target_include_directories(trainer_gemm_cblas SYSTEM PRIVATE ${CBLAS_INCLUDE_DIR})
  target_link_libraries(trainer_gemm_cblas PUBLIC trainer_settings ${CBLAS_LIBRARY})
endif()

# All that builds trainer, for a machine where you are not root. See docs/installing.md.
name: trainer
channels: [conda-forge, nodefaults]
dependencies:
  - gcc_linux-64=14
  - gxx_linux-64=14
  - sysroot_linux-64=2.28  # the glibc of RHEL 8, so that the binary also runs on nodes older than this one
  - cmake
  - make  # for libcsv, which is not among these
  - ninja
  - pkg-config
  - cli11
  - eigen
  - fmt
  - libcurl
  - libhwy
  - libutf8proc
  - nlohmann_json
  - onednn
  - openssl
  - pcre2
  - protozero
  - xxhash
  - zlib
  - zstd
  # Without these, the build is for the CPU alone. CUDA 12 runs under more drivers than 13 does.
  - cuda-version=12
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - nccl

find_package(CURL 7.75 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

add_library(trainer_storage STATIC
  cache.cpp checksum.cpp compression.cpp decoder.cpp download.cpp lock_file.cpp mds.cpp mds_files.cpp mds_index.cpp
  mds_shard.cpp mds_value.cpp mds_writer.cpp prefetcher.cpp remote.cpp waiting.cpp)
target_link_libraries(trainer_storage PUBLIC trainer_base PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::zstd ZLIB::ZLIB)

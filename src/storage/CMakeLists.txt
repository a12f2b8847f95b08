find_package(CURL 7.75 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

find_sources(.)
add_library(trainer_storage STATIC ${sources})
target_link_libraries(trainer_storage PUBLIC trainer_base PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::zstd ZLIB::ZLIB)

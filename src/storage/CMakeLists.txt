find_package(CURL 7.75 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

add_layer(storage trainer_base)
target_link_libraries(trainer_storage PRIVATE CURL::libcurl Eigen3::Eigen OpenSSL::Crypto PkgConfig::zstd ZLIB::ZLIB)

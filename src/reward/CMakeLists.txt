find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)

find_sources(.)
add_library(trainer_reward STATIC ${sources})
target_link_libraries(trainer_reward PUBLIC trainer_base PRIVATE OpenSSL::Crypto PkgConfig::pcre2)

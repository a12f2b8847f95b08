find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)

add_layer(reward trainer_base)
target_link_libraries(trainer_reward PRIVATE OpenSSL::Crypto PkgConfig::pcre2)
